"""The steps of python_step.h, which are compiled into the library as text."""
