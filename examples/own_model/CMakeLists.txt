cmake_minimum_required(VERSION 3.25)
project(own_model LANGUAGES CXX)

find_package(rankwise REQUIRED)
add_executable(own_model main.cpp)
target_link_libraries(own_model PRIVATE rankwise::rankwise)
