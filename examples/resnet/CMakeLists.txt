cmake_minimum_required(VERSION 3.22)
project(resnet LANGUAGES CXX)

find_package(pullback 0.1 REQUIRED)

add_executable(resnet main.cpp)
target_link_libraries(resnet PRIVATE pullback::pullback)
