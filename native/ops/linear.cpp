#include "ops/linear.h"

#include <algorithm>
#include <stdexcept>

namespace tokenloom {
namespace {

constexpr int kLocatedAhead = 4;  // panels

// An adapter's weights cannot be fetched before the entries that say where they are, so those go first.
// GCC deletes a call that only prefetches, unless it is inlined first.
[[gnu::always_inline]] inline void fetch_expansions(const Deltas& deltas, int panel, int panels) {
    if (panel >= panels) return;
    for (const Expansion* const up : deltas.ups) __builtin_prefetch(up + 2 * panel);
}

}  // namespace

void PreparedRows::reserve(size_t line_bytes, size_t row_count) {
    lines.reserve(line_bytes);
    scales.reserve(row_count * 4);
    sums.reserve(row_count * 4);
}

void PreparedRows::release() {
    for (Buffer* buffer : {&lines, &scales, &sums}) buffer->release();
}

Linear::Linear(std::shared_ptr<Matrix> matrix, RowNorm norm, std::span<const float> bias, bool adds,
               Activation activation)
    : matrix_(std::move(matrix)),
      norm_(std::move(norm)),
      epilogue_(matrix_->gated() ? Epilogue::gate
                : adds           ? Epilogue::add
                                 : Epilogue::store),
      activation_(activation) {
    if (norm_.width() != matrix_->width())
        throw std::invalid_argument("a norm does not have its matrix's width");
    if (adds && matrix_->gated()) throw std::invalid_argument("a gated layer cannot add onto its output");
    if (bias.empty()) return;
    if (bias.size() != size_t(matrix_->outputs()))
        throw std::invalid_argument("a bias does not have its matrix's length");
    for (int index = 0; index < matrix_->panels() * kPanel; ++index) {
        const int output = matrix_->output_at(index / kPanel, index % kPanel);
        bias_.push_back(output < 0 ? 0 : bias[output]);
    }
}

// An odd number of lines, to use every cache set.
size_t Linear::line_stride(const Device& device, int rows) const {
    return (size_t(rows) * input_chunk_bytes(device)) | kLine;
}

void Linear::prepare(Device& device, FloatRows input, int rows, PreparedRows& prepared, Deltas deltas) const {
    const size_t stride = line_stride(device, rows);
    prepared.reserve(stride * matrix_->chunks(), rows);
    prepared.view = {prepared.lines.data(), stride, prepared.scales.data<float>(),
                     prepared.sums.data<int32_t>()};
    prepared.rows = rows;

    if (deltas.rows) return prepare_with_deltas(device, input, prepared, deltas);
    const Preparation how = preparation();
    const auto work = [&](int row, int thread) {
        device.kernels.prepare(how, input.row(row), prepared.view, row, nullptr, device.scratch(thread));
    };
    device.pool.run(rows, work, weights());
}

// A task takes a few neighbours in the adapters' order, unless that would leave a thread with nothing.
void Linear::prepare_with_deltas(Device& device, FloatRows input, const PreparedRows& prepared,
                                 Deltas deltas) const {
    const Preparation how = preparation();
    const int rows = prepared.rows, each = rows >= kShrunkRows * device.pool.threads() ? kShrunkRows : 1;
    const size_t copy_bytes = round_up(how.width, kInputMultiple) * 2;
    const auto work = [&](int task, int thread) {
        uint8_t *const scratch = device.scratch(thread), *const copies =
                                                             scratch + row_scratch_bytes(how.width);
        const int panels = matrix_->panels(), first = device.pool.first_task(thread, panels);
        for (int ahead = 0; ahead < kLocatedAhead; ++ahead) fetch_expansions(deltas, first + ahead, panels);
        const RowDelta* adapted[kShrunkRows];
        int count = 0;
        for (int index = task * each; index < std::min(rows, (task + 1) * each); ++index) {
            const int row = deltas.order[index];
            uint8_t* const copy = deltas.rows[row].ranks ? copies + count * copy_bytes : nullptr;
            device.kernels.prepare(how, input.row(row), prepared.view, row, copy, scratch);
            if (copy) adapted[count++] = deltas.rows + row;
        }
        device.kernels.shrink(adapted, count, copies, int(copy_bytes / kLine));
    };
    device.pool.run(int(ceil_div(rows, each)), work, weights());
}

// Every panel passes over a block of rows, so a block should stay in the second-level cache. Where there
// are rows enough, each thread gets blocks of its own: the rows that it prepared, and will prepare next.
int Linear::row_blocks(const Device& device, int rows) const {
    constexpr size_t kBlockBytes = 640 << 10;
    constexpr int kLeastRows = 48;  // below this, reading a panel again for each block costs too much
    const size_t for_cache =
        ceil_div(size_t(rows) * input_chunk_bytes(device) * matrix_->chunks(), kBlockBytes);
    return std::clamp(int(round_up(for_cache, device.pool.threads())), 1, std::max(1, rows / kLeastRows));
}

Product Linear::product(int panel, const Activations& input, int rows, FloatRows output) const {
    return {matrix_->format(),
            matrix_->panel(panel),
            matrix_->chunks(),
            input,
            rows,
            bias_.empty() ? nullptr : &bias_[size_t(panel) * kPanel],
            nullptr,
            panel,
            epilogue_,
            activation_,
            output.data + panel * (matrix_->gated() ? kPanel / 2 : kPanel),
            output.stride,
            {}};
}

void Linear::multiply(Device& device, const PreparedRows& prepared, FloatRows output, Upcoming upcoming,
                      Deltas deltas) const {
    const Pool& pool = device.pool;
    const int panels = matrix_->panels(), blocks = row_blocks(device, prepared.rows), tasks = blocks * panels;
    const Upcoming own = weights();
    const auto work = [&](int task, int thread) {
        const int panel = task % panels, block = task / panels;
        const int first = int(int64_t{prepared.rows} * block / blocks),
                  end = int(int64_t{prepared.rows} * (block + 1) / blocks);

        // Fetch the panel that this thread will most likely take next, here or in the next layer.
        const bool more_here =
            task >= pool.first_task(thread, tasks) && task + 1 < pool.first_task(thread + 1, tasks);
        const Upcoming& next = more_here ? own : upcoming;
        const uint8_t* const next_panel =
            next.data +
            next.task_bytes * (more_here ? (panel + 1) % panels : pool.first_task(thread, next.tasks));

        const Activations& all = prepared.view;
        const Activations input{all.lines + size_t(first) * input_chunk_bytes(device), all.stride,
                                all.scales + first, all.sums + first};
        Product piece = product(panel, input, end - first, output.from(first));
        piece.ahead = {&next_panel, 1, std::min(next.task_bytes, own.task_bytes)};
        if (deltas.rows) piece.deltas = deltas.rows + first;
        fetch_expansions(deltas, panel + kLocatedAhead, panels);
        // The adapters' share of the panel arrives while the first tile is multiplied.
        for (const Expansion* const up : deltas.ups) {
            const Expansion &low = up[2 * panel], &high = up[2 * panel + 1];
            for (int line = 0; line < (low.ranks + high.ranks) / 2; ++line)
                __builtin_prefetch(low.lines + line * kLine, 0, 2);
        }
        device.kernels.multiply(piece, device.scratch(thread));
    };
    device.pool.run(tasks, work, upcoming);
}

}  // namespace tokenloom
