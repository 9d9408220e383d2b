#include "checker/judge/subject.h"

namespace rankwise {

std::string subject_of(const Finding& finding) {
  switch (finding.kind) {
    case Kind::Weight:
      return "the weight " + finding.name;
    case Kind::Input:
      return "the input " + finding.name;
    case Kind::Activation:
      return "the output of " + finding.name;
    case Kind::Loss:
      return "the loss";
    case Kind::Gradient:
      return "the gradient of " + finding.name;
    case Kind::GradNorm:
      return "the gradient norm";
    case Kind::Update:
      return "the update of " + finding.name;
    case Kind::State:
      return "the optimizer's " + finding.name;
    case Kind::Buffer:
      return (finding.cause == Cause::NotUpdated ? "the update of the buffer " : "the buffer ") +
             finding.name;
    case Kind::Tensor:
      break;
  }
  return finding.name;
}

}  // namespace rankwise
