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
file(GLOB_RECURSE stale ${package}/*.py ${package}/*.pyi)
file(REMOVE ${stale} ${package}/py.typed)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py *.pyi *.typed)
foreach(source IN LISTS sources)
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()
file(WRITE ${package}/torch_version.txt ${TORCH_VERSION})

if(SKBUILD)
  install(TARGETS rankwise_python LIBRARY DESTINATION . COMPONENT python)
  install(FILES ${package}/torch_version.txt DESTINATION . COMPONENT python)
  install(FILES pytest_rankwise.py rankwise_command.py
    DESTINATION ${SKBUILD_PLATLIB_DIR} COMPONENT python)
endif()
