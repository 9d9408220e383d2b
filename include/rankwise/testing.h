#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rankwise/group.h"
#include "rankwise/placement.h"

namespace torch::nn {
class Module;
}

/// Assertions for any test framework; rankwise/gtest.h adapts them to GoogleTest. An IValue is a
/// tensor, or lists, tuples and dicts of tensors and plain values. Shapes are never broadcast.
namespace rankwise::test {

/// True if the assertion holds.
struct [[nodiscard]] Result {
  /// Every difference, each with its path or rank.
  std::vector<std::string> failures;

  explicit operator bool() const { return failures.empty(); }
  std::string message() const;
};

/// Elements agree when |actual - expected| <= atol + rtol * |expected|.
struct Options {
  /// Give both or neither. By default `are_close` takes torch.testing's for the coarser dtype.
  std::optional<double> rtol;
  std::optional<double> atol;
  bool equal_nan = false;
  bool check_dtype = true;
  /// Globs. An entry of a dict is left out if one matches its key or its path, "layers.0.bias".
  std::vector<std::string> ignore;
};

Result are_close(const c10::IValue& actual, const c10::IValue& expected,
                 const Options& options = {});
/// `are_close` with no tolerance.
Result are_equal(const c10::IValue& actual, const c10::IValue& expected, Options options = {});
/// Some element differs. Tensors of different shapes fail, as a mistake in the test.
Result differ(const at::Tensor& a, const at::Tensor& b);

/// A dict of the module's parameters and buffers, by name, to compare with another's.
c10::IValue state_of(const torch::nn::Module& module);

/// `local` is close to what `rank` holds of `whole`. For a partial placement, use the next one.
Result is_shard_of(const at::Tensor& local, const at::Tensor& whole, const Placement& placement,
                   int rank, const Options& options = {});
/// The same for all ranks of `group`, which the placement's axes run through, with the terms of a
/// sum added up. All of them call it, and get the same result.
Result is_shard_of(const at::Tensor& local, const at::Tensor& whole, const Placement& placement,
                   const Group& group, const Options& options = {});

/// All ranks hold the same dtype, shape and bits. All call it, and get the same result, which
/// names the odd ones. Only checksums are sent.
Result equal_across(const at::Tensor& tensor, const Group& group);

/// Seeds torch's global generators, which ranks that are threads share: in a rank, use the next
/// one.
void seed(uint64_t seed);
/// A CPU generator to pass to at::randn and the like. Each `stream`, such as a rank, draws its own.
at::Generator generator(uint64_t seed, int stream = 0);

/// All call it. Those of the global `ranks`, or all, print their text in turn before any returns.
void print(const Group& group, const std::string& text, const std::vector<int>& ranks = {});

}  // namespace rankwise::test
