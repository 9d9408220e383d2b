# The library behind rankwise._core, and an importable package around it in the build folder.
set(package ${CMAKE_CURRENT_BINARY_DIR}/rankwise)

# It exports only its C functions, so it shares no C++ symbol with the torch beside it.
file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/bindings/exports.map)
add_library(rankwise_python MODULE ${bindings} $<TARGET_OBJECTS:rankwise_objects>)
set_target_properties(rankwise_python PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${package}/lib DEFINE_SYMBOL "" LINK_DEPENDS ${exports}
  INSTALL_RPATH "${rpath}")
target_link_options(rankwise_python PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined
  "$<$<BOOL:${RANKWISE_PORTABLE}>:-static-libstdc++;-static-libgcc>")
rankwise_internal(rankwise_python PCH rankwise_objects)

# Links rather than copies, so that an edit needs no build.
file(GLOB_RECURSE links ${package}/*.py ${package}/*.pyi)
foreach(link IN LISTS links)
  if(NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py *.typed)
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

if(SKBUILD)
  install(TARGETS rankwise_python LIBRARY DESTINATION lib COMPONENT python)
  install(FILES pytest_rankwise.py DESTINATION ${SKBUILD_PLATLIB_DIR} COMPONENT python)
endif()
if(SKBUILD AND RANKWISE_ENGINE)
  # What rankwise/_command.py checks before it starts the engine.
  file(GENERATE OUTPUT engine.json
    CONTENT "{\"torch\": \"${TORCH_VERSION}\", \"cuda\": $<BOOL:${RANKWISE_WITH_CUDA}>}\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/engine.json DESTINATION . COMPONENT python)
endif()
