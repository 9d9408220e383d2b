#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checker/trace/arguments.h"

// What torch's c10d operators mean. The C++ and the Python tracer only copy out their arguments.
namespace rankwise::collective_log {

/// The operators to intercept, without their namespace. A release of torch may lack some.
std::vector<std::string> traced_operators();

/// One call of an operator. Arguments go by their names in its schema, and lists are flattened.
/// The making of a group counts as an operator "new_group", with "members", on its parent.
struct OperatorCall {
  std::string name;
  std::map<std::string, TensorMetas> tensors;
  /// Flags and the reduce op too.
  std::map<std::string, std::vector<int64_t>> numbers;
  /// Within the group.
  int rank = 0;
  bool on_device = false;
};

/// For a process group of that `name` and description.
GroupInfo process_group_info(std::string_view name, std::string_view description,
                             std::vector<int> members);

/// All of the call but its frames. It points to `group`.
Call read_call(const OperatorCall& call, const GroupInfo& group);

}  // namespace rankwise::collective_log
