# What python/bindings/ defines, one section for each file there.

# module.cpp

__version__: str

class Error(RuntimeError): ...

# record.cpp

# trace.cpp

# testing.cpp
