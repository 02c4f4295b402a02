# A user's project. With URL it fetches Warpfold; otherwise it finds an installed one.
cmake_minimum_required(VERSION 3.25)
project(User LANGUAGES C CXX)

if(URL)
  include(FetchContent)
  FetchContent_Declare(warpfold GIT_REPOSITORY ${URL} GIT_TAG main)
  FetchContent_MakeAvailable(warpfold)
else()
  find_package(warpfold 0.1 REQUIRED)
endif()

add_executable(from_cpp softmax.cpp)
target_link_libraries(from_cpp PRIVATE warpfold::warpfold)
add_executable(from_c softmax.c)
target_link_libraries(from_c PRIVATE warpfold::warpfold)

warpfold_export(rows TARGETS cpu COMPILE softmax --shape rows,4)
add_executable(from_export exported.c)
target_link_libraries(from_export PRIVATE rows)
