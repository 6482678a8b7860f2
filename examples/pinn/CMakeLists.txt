cmake_minimum_required(VERSION 3.22)
project(pinn LANGUAGES CXX)

find_package(pullback 0.1 REQUIRED)

add_executable(pinn main.cpp)
target_link_libraries(pinn PRIVATE pullback::pullback)
