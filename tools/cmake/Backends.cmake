# Decides which back ends are built. WARPFOLD_BACKENDS lists them all, and WARPFOLD_WITH_<KIND> is
# true for those that are switched on and have what they need.

# Registers the back end in codegen/<kind>. It is left out, with `remedy`, unless `found` is true.
macro(warpfold_backend kind found remedy)
  string(TOUPPER ${kind} upper)
  option(WARPFOLD_${upper} "Build the ${kind} back end" ON)
  list(APPEND WARPFOLD_BACKENDS ${kind})
  set(WARPFOLD_WITH_${upper} OFF)
  if(NOT WARPFOLD_${upper})
    set(WARPFOLD_ABSENCE_${upper} "it is switched off. Build with -DWARPFOLD_${upper}=ON")
  elseif(NOT ${found})
    set(WARPFOLD_ABSENCE_${upper} "${remedy}")
  else()
    set(WARPFOLD_WITH_${upper} ON)
  endif()
  if(NOT WARPFOLD_WITH_${upper})
    message(STATUS "Leaving out the ${kind} back end: ${WARPFOLD_ABSENCE_${upper}}")
  endif()
endmacro()

find_path(WARPFOLD_CUDA_ROOT include/nvrtc.h HINTS ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda /opt/cuda DOC "The CUDA toolkit")
if(WARPFOLD_CUDA_ROOT)
  set(lasting_cuda_root ${WARPFOLD_CUDA_ROOT})
elseif(SKBUILD)
  # pip lends the build NVIDIA's headers, in a temporary folder where nothing may be sought later.
  find_path(lent_cuda_root include/nvrtc.h PATH_SUFFIXES nvidia/cu13 NO_CACHE)
  set(WARPFOLD_CUDA_ROOT ${lent_cuda_root})
endif()
find_path(WARPFOLD_HIP_INCLUDE hip/hip_runtime_api.h HINTS ENV ROCM_PATH PATHS /opt/rocm
          PATH_SUFFIXES include)
find_path(WARPFOLD_OCML_ROOT amdgcn/bitcode/ocml.bc HINTS ENV ROCM_PATH
          PATHS /opt/rocm /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} PATH_SUFFIXES lib)
find_path(WARPFOLD_OPENCL_INCLUDE CL/cl_ext.h)

set(no_toolkit "no CUDA toolkit was found. Install one, set CUDA_HOME and build again")
warpfold_backend(cpu TRUE "")
warpfold_backend(cuda WARPFOLD_CUDA_ROOT "${no_toolkit}")
warpfold_backend(nvptx WARPFOLD_CUDA_ROOT "${no_toolkit}")
warpfold_backend(rocm WARPFOLD_HIP_INCLUDE
                 "the HIP headers were not found. Install libamdhip64-dev and build again")
warpfold_backend(spirv WARPFOLD_OPENCL_INCLUDE
                 "the OpenCL headers were not found. Install opencl-c-headers and build again")
