# ONNX import. Its schema is compiled for protobuf's lite runtime and under another package name,
# so that nothing collides with the copies in PyTorch, ONNX Runtime or Python's onnx.
find_package(Protobuf REQUIRED)
find_file(WARPFOLD_ONNX_SCHEMA onnx/onnx.proto REQUIRED)

file(READ ${WARPFOLD_ONNX_SCHEMA} schema)
string(REPLACE "package onnx;" "package onnx_schema;" schema "${schema}")
string(REPLACE "option optimize_for = LITE_RUNTIME;" "" schema "${schema}")
# Older schemas lack these fields of functions.
if(NOT schema MATCHES "attribute_proto =")
  string(REPLACE "message FunctionProto {"
         "message FunctionProto { repeated AttributeProto attribute_proto = 11;" schema "${schema}")
endif()
if(NOT schema MATCHES "overload =")
  string(REPLACE "message FunctionProto {" "message FunctionProto { optional string overload = 13;"
         schema "${schema}")
  string(REPLACE "message NodeProto {" "message NodeProto { optional string overload = 8;" schema
         "${schema}")
endif()
file(CONFIGURE OUTPUT onnx_schema.proto CONTENT "@schema@ option optimize_for = LITE_RUNTIME;"
     @ONLY)
add_custom_command(OUTPUT onnx_schema.pb.cc onnx_schema.pb.h DEPENDS onnx_schema.proto
                   COMMAND protobuf::protoc --cpp_out=. onnx_schema.proto)

add_library(warpfold_onnx_schema STATIC onnx_schema.pb.cc)
target_include_directories(warpfold_onnx_schema SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(warpfold_onnx_schema PUBLIC protobuf::libprotobuf-lite)

add_library(warpfold_onnx OBJECT)
warpfold_add_sources(warpfold_onnx RECURSE .)
target_link_libraries(warpfold_onnx PUBLIC warpfold_internal warpfold_onnx_schema)
# Converters only build expressions, and take far longer to optimise than to run.
file(GLOB converters converters/*/*.cpp)
set_source_files_properties(${converters} PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(warpfold PRIVATE warpfold_onnx)
