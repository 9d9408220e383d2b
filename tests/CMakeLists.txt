# Each folder of C++ tests is one executable, FOLDER_tests. Suites named Slow* run with --slow.
find_package(GTest REQUIRED)

# Tests are not optimized, which halves their build time; the code that they test is.
add_library(test_settings INTERFACE)
target_compile_options(test_settings INTERFACE -O0)
target_compile_definitions(test_settings INTERFACE RANKWISE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_include_directories(test_settings INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_settings INTERFACE rankwise_torch GTest::gtest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC test_settings)
target_precompile_headers(test_support PRIVATE ${torch_headers} <gtest/gtest.h>)
rankwise_internal(test_support)

add_custom_target(cpp_tests)
add_custom_target(precompiled_headers DEPENDS rankwise_objects rankwise test_support)
set_target_properties(test_support PROPERTIES EXCLUDE_FROM_ALL ON)

file(GLOB tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*/*_test.cpp)
list(TRANSFORM tests REPLACE "/[^/]+$" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
foreach(folder IN LISTS folders)
  cmake_path(GET folder FILENAME name)
  cmake_path(GET folder PARENT_PATH half)
  file(GLOB sources ${folder}/*_test.cpp)
  add_executable(${name}_tests EXCLUDE_FROM_ALL ${sources})
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(${name}_tests PRIVATE
    test_support GTest::gtest_main $<IF:$<STREQUAL:${half},engine>,rankwise,rankwise_core>)
  rankwise_internal(${name}_tests PCH test_support)
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
  add_dependencies(cpp_tests ${name}_tests)
endforeach()

# Programs that the Python tests start.
foreach(source engine/comm/rank_program.cpp engine/serial_dump.cpp)
  cmake_path(GET source STEM program)
  add_executable(${program} EXCLUDE_FROM_ALL ${source})
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(${program} PRIVATE test_support rankwise)
  rankwise_internal(${program} PCH test_support)
  add_dependencies(cpp_tests ${program})
endforeach()

# Never built here: it gives clang-tidy the example's flags. A slow test builds it as users do.
add_library(own_model_example OBJECT EXCLUDE_FROM_ALL ../examples/own_model/main.cpp)
target_link_libraries(own_model_example PRIVATE test_support)
rankwise_internal(own_model_example PCH test_support)
