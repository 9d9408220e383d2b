# `cmake --install` gives the executable and the package for find_package(rankwise). A wheel takes
# only the components "runtime" and "python" (see pyproject.toml).
include(CMakePackageConfigHelpers)

# A wheel may be built against a torch that is gone afterwards, so it finds torch when it starts.
set(rpath $ORIGIN/../lib)
if(NOT SKBUILD)
  list(APPEND rpath ${TORCH_LIBRARY_DIR})
endif()
get_target_property(hwy_library hwy::hwy LOCATION)
cmake_path(GET hwy_library PARENT_PATH hwy_folder)
if(NOT hwy_folder MATCHES "^(/usr)?/lib")
  list(APPEND rpath ${hwy_folder})
endif()
list(REMOVE_DUPLICATES rpath)
set(libraries rankwise_core)
set(executables rankwise_cli)
if(RANKWISE_ENGINE)
  list(APPEND libraries rankwise)
  list(APPEND executables rankwise_engine)
endif()
set_target_properties(${libraries} ${executables} PROPERTIES INSTALL_RPATH "${rpath}")

install(TARGETS ${libraries} EXPORT rankwise LIBRARY DESTINATION lib COMPONENT runtime)
install(TARGETS ${executables} RUNTIME DESTINATION bin COMPONENT runtime)
install(DIRECTORY include/rankwise DESTINATION include COMPONENT development)

set(package ${PROJECT_BINARY_DIR}/package)
configure_file(cmake/rankwiseConfig.cmake.in ${package}/rankwiseConfig.cmake @ONLY)
write_basic_package_version_file(${package}/rankwiseConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(EXPORT rankwise NAMESPACE rankwise:: FILE rankwiseTargets.cmake
  DESTINATION lib/cmake/rankwise COMPONENT development)
install(FILES ${package}/rankwiseConfig.cmake ${package}/rankwiseConfigVersion.cmake cmake/Torch.cmake
  DESTINATION lib/cmake/rankwise COMPONENT development)
