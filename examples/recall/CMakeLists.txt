cmake_minimum_required(VERSION 3.22)
project(recall LANGUAGES CXX)

find_package(pullback 0.1 REQUIRED)

add_executable(recall main.cpp)
target_link_libraries(recall PRIVATE pullback::pullback)
