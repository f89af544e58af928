cmake_minimum_required(VERSION 3.20)
project(tokenloom LANGUAGES CXX)

option(TOKENLOOM_KERNEL_CHECK "Build the stand-alone kernel check instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

file(GLOB engine_sources CONFIGURE_DEPENDS native/runtime/*.cpp native/ops/*.cpp native/cache/*.cpp)
add_library(engine STATIC ${engine_sources})
target_include_directories(engine PUBLIC native)
target_link_libraries(engine PUBLIC Threads::Threads)
# A contracted multiply-add rounds differently, so only the fused ones that we wrote may exist.
set(exact_math -ffp-contract=off -fno-math-errno  -Wall -Wextra)
target_compile_options(engine PRIVATE ${exact_math})

# Only these files may use more than the baseline instructions; the right one is chosen at run time.
function(add_isa name source)
  add_library(${name} OBJECT native/isa/${source})
  target_compile_options(${name} PRIVATE ${exact_math} ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(scalar scalar.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  # GCC 12 warns about its own AVX-512 headers.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_isa(avx2 avx2.cpp ${avx2})
  add_isa(avx512_vnni avx512.cpp ${avx512})
  add_isa(avx512 avx512.cpp ${avx512} -mavx512bf16)
else()
  add_isa(neon neon.cpp -march=armv8.2-a+dotprod)
endif()

if(TOKENLOOM_KERNEL_CHECK)
  add_executable(kernel_check tests/native/kernel_check.cpp)
  target_compile_options(kernel_check PRIVATE ${exact_math})
  target_link_libraries(kernel_check PRIVATE engine)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core NOMINSIZE native/bindings.cpp native/bindings_program.cpp)
  target_link_libraries(_core PRIVATE engine)
  install(TARGETS _core LIBRARY DESTINATION tokenloom/_backends/cpu)
endif()
