# The module rankwise._core, and an importable package around it in the build folder.
find_library(TORCH_PYTHON_LIBRARY torch_python PATHS ${TORCH_LIBRARY_DIR} NO_DEFAULT_PATH REQUIRED)
set(package ${CMAKE_CURRENT_BINARY_DIR}/rankwise)

# pybind11 comes from beside torch's headers: only the one that torch was built with sees its types.
file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
Python_add_library(rankwise_python MODULE WITH_SOABI ${bindings})
set_target_properties(rankwise_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} DEFINE_SYMBOL ""
  INSTALL_RPATH $ORIGIN/lib)
target_link_libraries(rankwise_python PRIVATE rankwise ${TORCH_PYTHON_LIBRARY})
rankwise_internal(rankwise_python PCH rankwise)

# Links rather than copies, so that an edit needs no build.
file(GLOB_RECURSE links ${package}/*.py ${package}/*.pyi)
foreach(link IN LISTS links)
  if(NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py *.pyi *.typed)
foreach(source IN LISTS sources)
  set(link ${CMAKE_CURRENT_BINARY_DIR}/${source})
  file(REAL_PATH ${source} source)
  if(IS_SYMLINK ${link})
    file(READ_SYMLINK ${link} target)
    if(target STREQUAL source) # a running program may be importing it
      continue()
    endif()
  endif()
  cmake_path(GET link PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${source} ${link} SYMBOLIC)
endforeach()
file(GENERATE OUTPUT ${package}/torch_version.txt CONTENT ${TORCH_VERSION})

if(SKBUILD)
  install(TARGETS rankwise_python LIBRARY DESTINATION . COMPONENT python)
  install(FILES ${package}/torch_version.txt DESTINATION . COMPONENT python)
  install(FILES pytest_rankwise.py rankwise_command.py
    DESTINATION ${SKBUILD_PLATLIB_DIR} COMPONENT python)
endif()
