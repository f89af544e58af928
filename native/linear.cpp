#include "linear.h"

#include <algorithm>
#include <stdexcept>

namespace tokenloom {

Linear::Linear(std::shared_ptr<Matrix> matrix, std::span<const float> gains, std::optional<float> epsilon,
               std::span<const float> bias, bool adds)
    : matrix_(std::move(matrix)),
      gains_(padded_vector(gains, matrix_->width())),
      epsilon_(epsilon),
      epilogue_(matrix_->gated() ? Epilogue::swiglu
                : adds           ? Epilogue::add
                                 : Epilogue::store) {
    if (adds && matrix_->gated()) throw std::invalid_argument("a gated layer cannot add onto its output");
    if (bias.empty()) return;
    if (bias.size() != size_t(matrix_->outputs()))
        throw std::invalid_argument("a bias does not have its matrix's length");
    for (int index = 0; index < matrix_->panels() * kPanel; ++index) {
        const int output = matrix_->output_at(index / kPanel, index % kPanel);
        bias_.push_back(output < 0 ? 0 : bias[output]);
    }
}

void Linear::prepare(Device& device, FloatRows input, int rows, PreparedRows& prepared) const {
    // An odd number of lines, to use every cache set.
    const size_t stride = (size_t(rows) * input_chunk_bytes(device)) | kLine;
    prepared.lines.reserve(stride * matrix_->chunks());
    prepared.scales.reserve(size_t(rows) * 4);
    prepared.sums.reserve(size_t(rows) * 4);
    prepared.view = {prepared.lines.data(), stride, prepared.scales.data<float>(),
                     prepared.sums.data<int32_t>()};
    prepared.rows = rows;

    const Preparation how{arithmetic_of(matrix_->format()), matrix_->width(), gains_.data(),
                          epsilon_.has_value(), epsilon_.value_or(0)};
    const auto work = [&](int row, int thread) {
        device.kernels.prepare(how, input.data + row * input.stride, prepared.view, row,
                               device.scratch(thread));
    };
    device.pool.run(rows, work, weights());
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

void Linear::multiply(Device& device, const PreparedRows& prepared, FloatRows output,
                      Upcoming upcoming) const {
    const Pool& pool = device.pool;
    const int panels = matrix_->panels(), blocks = row_blocks(device, prepared.rows), tasks = blocks * panels;
    const int panel_outputs = matrix_->gated() ? kPanel / 2 : kPanel;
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
        const Product product{matrix_->format(),
                              matrix_->panel(panel),
                              matrix_->chunks(),
                              {all.lines + size_t(first) * input_chunk_bytes(device), all.stride,
                               all.scales + first, all.sums + first},
                              end - first,
                              bias_.empty() ? nullptr : &bias_[size_t(panel) * kPanel],
                              epilogue_,
                              output.data + first * output.stride + panel * panel_outputs,
                              output.stride,
                              {&next_panel, 1, std::min(next.task_bytes, own.task_bytes)}};
        device.kernels.multiply(product, device.scratch(thread));
    };
    device.pool.run(tasks, work, upcoming);
}

}  // namespace tokenloom
