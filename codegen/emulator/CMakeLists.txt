# Debian's static Boost.Context is not position-independent.
set(Boost_USE_STATIC_LIBS OFF)
find_package(Boost REQUIRED CONFIG COMPONENTS context)

warpfold_add_sources(warpfold . ptx spirv)
warpfold_use_llvm_target(${LLVM_NATIVE_ARCH})
target_link_libraries(warpfold PRIVATE Boost::context)
add_subdirectory(amdgcn)
