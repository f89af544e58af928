#include "ops/mixture.h"

namespace tokenloom {
namespace {

FloatRows reserve_rows(Buffer& buffer, size_t rows, int width) {
    buffer.reserve(round_up(rows, 64) * row_stride(width) * 4);
    return {buffer.data<float>(), row_stride(width)};
}

// Multiplies each place's row of `input`, which is row `sources[place]` if they are given, by its expert.
void multiply_groups(Device& device, const std::vector<Linear>& experts, FloatRows input, const int* sources,
                     FloatRows output, PreparedRows& prepared, MixtureWorkspace& work) {
    size_t all_bytes = 0;
    for (const auto& group : work.groups) all_bytes += experts[group.expert].line_bytes(group.rows);
    prepared.reserve(all_bytes, work.places.size());
    uint8_t* lines = prepared.lines.data();
    int joined_panels = 0;  // the most that an expert with a joined matrix stores
    work.task_groups.clear();
    for (auto& group : work.groups) {
        const Linear& expert = experts[group.expert];
        group.input = {lines, prepared.scales.data<float>() + group.first_place,
                       prepared.sums.data<int32_t>() + group.first_place, group.rows};
        lines += expert.line_bytes(group.rows);
        group.first_task = int(work.task_groups.size());
        work.task_groups.resize(group.first_task + expert.stored_panels(), int(&group - work.groups.data()));
        if (expert.matrix().joined()) joined_panels = std::max(joined_panels, expert.stored_panels());
    }

    // Each expert has its own quantizing gains, so a row is prepared once for each of its experts.
    device.pool.run(int(work.places.size()), [&](int place, int thread) {
        const auto& group = work.groups[work.groups_at[place]];
        experts[group.expert].prepare_row(device, input.row(sources ? sources[place] : place), group.input,
                                          place - group.first_place, nullptr, device.scratch(thread));
    });

    const FloatRows sums =
        joined_panels ? prepared.reserve_section_outputs(work.places.size(), joined_panels) : output;
    const int tasks = int(work.task_groups.size());
    device.pool.run(tasks, [&](int task, int thread) {
        const int next_task = std::min(task + 1, tasks - 1);
        const auto &group = work.groups[work.task_groups[task]],
                   &next_group = work.groups[work.task_groups[next_task]];
        const auto next = experts[next_group.expert].stored_panel(next_task - next_group.first_task);
        const uint8_t* const next_panel = next.data();
        const Linear& expert = experts[group.expert];
        Product product = expert.product(task - group.first_task, group.input, 0, group.rows,
                                         (expert.matrix().joined() ? sums : output).from(group.first_place));
        product.ahead = {&next_panel, 1, next.size()};
        run_product(device, product, thread);
    });
    if (!joined_panels) return;

    const int panels = experts[0].matrix().panels();
    device.pool.run(int(work.groups.size()) * panels, [&](int task, int) {
        const auto& group = work.groups[task / panels];
        if (const Linear& expert = experts[group.expert]; expert.matrix().joined())
            expert.finish(device, task % panels, sums.from(group.first_place), group.rows,
                          output.from(group.first_place), nullptr);
    });
}

FloatRows expert_outputs(Device& device, const std::vector<Linear>& experts,
                         const std::optional<Split>& split, FloatRows input, const int* sources,
                         Buffer& memory, PreparedRows& prepared, MixtureWorkspace& work) {
    const int rows = int(work.places.size());
    const FloatRows own = reserve_rows(split ? work.own_columns : memory, rows, experts[0].output_width());
    multiply_groups(device, experts, input, sources, own, prepared, work);
    if (!split) return own;
    const FloatRows whole = reserve_rows(memory, rows, split->whole());
    split->gather(device, own, rows, whole);
    return whole;
}

bool gives(const Linear& linear, const std::optional<Split>& split, int width) {
    return split ? linear.output_width() == split->own() && split->whole() == width
                 : linear.output_width() == width;
}

}  // namespace

Mixture::Mixture(Linear router, std::vector<Linear> ups, std::vector<Linear> downs, int chosen,
                 bool renormalize, std::optional<Split> up_split, std::optional<Split> down_split)
    : router_(std::move(router)),
      ups_(std::move(ups)),
      downs_(std::move(downs)),
      chosen_(chosen),
      renormalize_(renormalize),
      up_split_(std::move(up_split)),
      down_split_(std::move(down_split)) {
    const int experts = router_.output_width();
    bool fits = !router_.adds() && ups_.size() == size_t(experts) && downs_.size() == size_t(experts) &&
                chosen >= 1 && chosen <= experts;
    for (int index = 0; fits && index < experts; ++index) {
        const Linear &up = ups_[index], &down = downs_[index];
        fits = up.matrix().gated() && up.input_width() == width() &&
               up.output_width() == ups_[0].output_width() && !down.matrix().gated() && !down.adds() &&
               gives(up, up_split_, down.input_width()) && gives(down, down_split_, width());
    }
    if (!fits) throw std::invalid_argument("a mixture has an impossible shape");
}

// Takes the highest scores in turn. Whatever they are, even NaN, it ends with distinct experts.
void Mixture::choose(const float* scores, const float* shares, int* experts, float* chosen_shares) const {
    int found = 0;
    for (int expert = 0; expert < int(ups_.size()); ++expert) {
        int place = found;
        while (place > 0 && scores[expert] > scores[experts[place - 1]]) --place;
        if (place == chosen_) continue;
        found = std::min(found + 1, chosen_);
        std::copy_backward(experts + place, experts + found - 1, experts + found);
        experts[place] = expert;
    }
    float total = 0;
    for (int pick = 0; pick < chosen_; ++pick) total += shares[experts[pick]];
    for (int pick = 0; pick < chosen_; ++pick)
        chosen_shares[pick] = shares[experts[pick]] / (renormalize_ ? total : 1);
}

void Mixture::route(Device& device, FloatRows input, int rows, PreparedRows& prepared,
                    MixtureWorkspace& work) const {
    const FloatRows scores = reserve_rows(work.scores, rows, router_.output_width());
    router_.prepare(device, input, rows, prepared);
    router_.multiply(device, prepared, scores, {});
    work.experts.resize(size_t(rows) * chosen_);
    work.shares.resize(size_t(rows) * chosen_);
    device.pool.run(rows, [&](int row, int thread) {
        float* const shares = reinterpret_cast<float*>(device.scratch(thread));
        device.kernels.softmax(scores.row(row), router_.output_width(), shares);
        choose(scores.row(row), shares, &work.experts[size_t(row) * chosen_],
               &work.shares[size_t(row) * chosen_]);
    });
}

void Mixture::group(MixtureWorkspace& work) const {
    const int picks = int(work.experts.size());
    std::vector<int> next_place(ups_.size());
    for (const int expert : work.experts) ++next_place[expert];
    work.groups.clear();
    work.groups_at.clear();
    for (int expert = 0; expert < int(ups_.size()); ++expert) {
        const int first = int(work.groups_at.size()), rows = std::exchange(next_place[expert], first);
        work.groups_at.resize(first + rows, int(work.groups.size()));
        if (rows) work.groups.push_back({expert, first, rows, {}, 0});
    }
    work.places.resize(picks);
    work.sources.resize(picks);
    for (int pick = 0; pick < picks; ++pick) {
        work.places[pick] = next_place[work.experts[pick]]++;
        work.sources[work.places[pick]] = pick / chosen_;
    }
}

// A row's experts are added from the highest score down, whichever rows they were grouped with.
void Mixture::combine(Device& device, FloatRows outputs, FloatRows total, int rows,
                      const MixtureWorkspace& work, Upcoming upcoming) const {
    const int count = width();
    const auto add = [&](int row, int) {
        float* const sums = total.row(row);
        for (int pick = row * chosen_; pick < (row + 1) * chosen_; ++pick) {
            const float *const values = outputs.row(work.places[pick]), share = work.shares[pick];
            for (int i = 0; i < count; ++i) sums[i] += values[i] * share;
        }
    };
    device.pool.run(rows, add, upcoming);
}

void Mixture::run(Device& device, FloatRows input, FloatRows total, int rows, PreparedRows& prepared,
                  MixtureWorkspace& work, Upcoming upcoming) const {
    // Bounds the workspace. With 8 of 128 experts each still gets 64 rows, enough to hide reading it.
    constexpr int kMostRows = 1024;
    for (int first = 0; first < rows; first += kMostRows) {
        const int count = std::min(kMostRows, rows - first);
        route(device, input.from(first), count, prepared, work);
        group(work);
        const FloatRows inner = expert_outputs(device, ups_, up_split_, input.from(first),
                                               work.sources.data(), work.inner, prepared, work);
        const FloatRows outputs =
            expert_outputs(device, downs_, down_split_, inner, nullptr, work.outputs, prepared, work);
        combine(device, outputs, total.from(first), count, work, upcoming);
    }
}

}  // namespace tokenloom
