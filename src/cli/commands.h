#pragma once

#include <optional>
#include <string>
#include <vector>

namespace rankwise::cli {

enum ExitCode { kDone = 0, kFault = 1, kBadInput = 2, kInconclusive = 3 };

struct CheckArguments {
  std::vector<std::string> command;
  std::string reference;
  std::string steps = "3";
  std::string precision = "both";
  double timeout = 120;
  std::string keep;
  std::vector<std::string> adaptors;
  bool map = false;
  std::vector<std::string> accept;
  std::vector<std::string> ignore;
  std::vector<std::string> rename;
  std::vector<std::string> place;
  bool json = false;
  std::string html;
};

struct DiffArguments {
  std::string reference;
  std::string candidate;
  std::string calibrate;
  std::optional<double> rtol;
  std::optional<double> atol;
  bool exact = false;
  std::vector<std::string> ignore;
  std::vector<std::string> rename;
  std::vector<std::string> place;
  bool json = false;
  std::string html;
};

struct ExplainArguments {
  std::string trace;
  bool json = false;
};

struct PlanArguments {
  std::string layout;
  std::optional<int> layers;
  std::string model;
  std::string dtype = "fp32";
  std::optional<int64_t> seq_len;
  std::optional<int64_t> batch;
  bool json = false;
};

int run_check(const CheckArguments& arguments);
int run_plan(const PlanArguments& arguments);
int run_diff(const DiffArguments& arguments);
int run_explain(const ExplainArguments& arguments);

}  // namespace rankwise::cli
