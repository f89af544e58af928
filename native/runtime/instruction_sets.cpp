#include "runtime/instruction_sets.h"

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <random>

#include "ops/attention.h"
#include "ops/linear.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace tokenloom {

extern const Kernels kScalarKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels, kAvx512Kernels,
    kNeonKernels;
Kernels amx_kernels();
Kernels i8mm_kernels();

namespace {

#if defined(TOKENLOOM_SCALAR_ONLY)
std::vector<Kernels> vector_kernels() { return {}; }
#elif defined(__x86_64__)
struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// Linux lets a process use the tiles only once it has asked.
bool may_use_tiles() {
#ifdef __linux__
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

std::vector<Kernels> vector_kernels() {
    constexpr unsigned kAvxVnni = 1 << 4, kTilesAndInt8 = 3 << 24;
    const Leaf features(7, 0);
    const bool avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (Leaf(1, 0).ecx & bit_F16C);
    const bool vnni = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
    std::vector<Kernels> usable;
    if (vnni && (features.edx & kTilesAndInt8) == kTilesAndInt8 && may_use_tiles())
        usable.push_back(amx_kernels());
    if (bf16) usable.push_back(kAvx512Kernels);
    if (vnni) usable.push_back(kAvx512VnniKernels);
    if (avx2 && features.eax >= 1 && (Leaf(7, 1).eax & kAvxVnni)) usable.push_back(kAvxVnniKernels);
    if (avx2) usable.push_back(kAvx2Kernels);
    return usable;
}
#else
std::vector<Kernels> vector_kernels() {
#ifdef __APPLE__
    int i8mm = 0;
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
#else
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return {};
    const bool i8mm = getauxval(AT_HWCAP2) >> 13 & 1;  // older C libraries have no name for the bit
#endif
    if (i8mm) return {i8mm_kernels(), kNeonKernels};
    return {kNeonKernels};
}
#endif

// Small products in each arithmetic and attention in each KV format, for one row and for more than two tiles.
std::vector<float> sample_results(const Kernels& kernels) {
    constexpr int kRows = 33, kWidth = kStretch;
    const auto device = std::make_shared<Device>(1, kernels);
    std::minstd_rand random;
    std::vector<float> values((kRows + 2) * kWidth), results;
    for (float& value : values) value = float(int(random() % 2001) - 1000) / 1024;
    const std::vector<float> ones(kWidth, 1);
    const FloatRows input{values.data(), kWidth};
    const auto next_output = [&] {
        results.resize(results.size() + kRows * kPanel);
        return FloatRows{&results[results.size() - kRows * kPanel], kPanel};
    };

    using enum Format;
    for (const Format format : {bf16, int8, int4, q4_k, q6_k, q8_0}) {
        const auto matrix = std::make_shared<Matrix>(device, format, kPanel, kWidth, false);
        if (is_coded(format)) {
            std::vector<uint8_t> codes(matrix->panel_bytes());
            for (uint8_t& code : codes) code = uint8_t(random() & 0xbf);  // any scale is finite
            matrix->pack({CodedRows{codes.data(), kPanel, codes.size() / kPanel}}, nullptr);
        } else {
            matrix->pack({Rows{reinterpret_cast<uint8_t*>(values.data()), Dtype::f32, kPanel, kWidth}}, ones);
        }
        const Linear linear(matrix, RowNorm(ones), {}, false, Activation::none);
        PreparedRows prepared;
        for (const int rows : {1, kRows}) {
            linear.prepare(*device, input, rows, prepared);
            linear.multiply(*device, prepared, next_output(), {});
        }
    }
    for (const KvFormat format : {KvFormat::bf16, KvFormat::int8}) {
        PagePool pages;
        LayerHeads heads{1, 1, kPanel};
        heads.kv_format = format;
        Attention attention(*device, pages, false, {heads});
        Batch batch;
        batch.spans.push_back({0, kRows, 0, 0});
        attention.plan(batch);
        attention.store(0, input, input.from(1), input.from(2));
        attention.attend(0, nullptr, next_output(), {});
    }
    return results;
}

bool agrees_with_reference(const Kernels& kernels) {
    static std::mutex mutex;
    static std::map<std::string, bool> verdicts{{kScalarKernels.isa, true}};
    const std::lock_guard lock(mutex);
    if (!verdicts.contains(kernels.isa)) {
        static const std::vector<float> reference = sample_results(kScalarKernels);
        const bool agrees =
            !std::memcmp(sample_results(kernels).data(), reference.data(), reference.size() * 4);
        if (!agrees)
            std::fprintf(stderr, "The %s kernels give wrong results here, and are not used.\n", kernels.isa);
        verdicts[kernels.isa] = agrees;
    }
    return verdicts[kernels.isa];
}

}  // namespace

std::vector<Kernels>& usable_kernels() {
    static std::vector<Kernels> usable = [] {
        std::vector<Kernels> all = vector_kernels();
        all.push_back(kScalarKernels);
        return all;
    }();
    return usable;
}

const Kernels& checked_kernels(const std::string& isa) {
    for (const Kernels& kernels : usable_kernels()) {
        if ((isa.empty() || isa == kernels.isa) && agrees_with_reference(kernels)) return kernels;
    }
    throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

}  // namespace tokenloom
