#pragma once

#include "rankwise/error.h"

namespace rankwise {

/// A wait for other ranks failed. The cause is most likely on one of them.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace rankwise
