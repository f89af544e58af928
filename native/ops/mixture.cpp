#include "ops/mixture.h"

namespace tokenloom {
namespace {

FloatRows reserve_rows(Buffer& buffer, size_t rows, int width) {
    buffer.reserve(round_up(rows, 64) * row_stride(width) * 4);
    return {buffer.data<float>(), row_stride(width)};
}

// What the experts multiply: a row for each place, or else for each `picks_a_row` picks.
struct ExpertInput {
    FloatRows rows;
    int picks_a_row = 0;
    bool is_prepared_alike = false;  // by all the experts; not so if each has quantizing gains of its own
};

void prepare_places(Device& device, const std::vector<Linear>& experts, const ExpertInput& input,
                    const MixtureWorkspace& work) {
    const int picks = int(work.places.size()), each = input.is_prepared_alike ? input.picks_a_row : 1;
    device.pool.run(picks / each, [&](int task, int thread) {
        const int place = input.is_prepared_alike ? work.places[task * each] : task;
        const auto& group = work.groups[work.groups_at[place]];
        const Linear& expert = experts[group.expert];
        expert.prepare_row(device, input.rows.row(input.picks_a_row ? work.sources[place] : place),
                           group.input, place - group.first_place, nullptr, device.scratch(thread));
        for (int pick = task * each + 1; pick < (task + 1) * each; ++pick) {
            const auto& other = work.groups[work.groups_at[work.places[pick]]];
            expert.copy_row(group.input, place - group.first_place, other.input,
                            work.places[pick] - other.first_place);
        }
    });
}

// Multiplies each place's row by its expert.
void multiply_groups(Device& device, const std::vector<Linear>& experts, const ExpertInput& input,
                     FloatRows output, PreparedRows& prepared, MixtureWorkspace& work, Upcoming upcoming) {
    size_t all_bytes = 0;
    for (const auto& group : work.groups) all_bytes += experts[group.expert].line_bytes(group.rows);
    prepared.reserve(all_bytes, work.places.size());
    uint8_t* lines = prepared.lines.data();
    int joined_panels = 0;  // the most that an expert that needs finishing stores
    work.task_groups.clear();
    for (auto& group : work.groups) {
        const Linear& expert = experts[group.expert];
        group.input = {lines, prepared.scales.data<float>() + group.first_place,
                       prepared.sums.data<int32_t>() + group.first_place, group.rows};
        lines += expert.line_bytes(group.rows);
        group.first_task = int(work.task_groups.size());
        work.task_groups.resize(group.first_task + expert.stored_panels(), int(&group - work.groups.data()));
        if (expert.needs_finishing()) joined_panels = std::max(joined_panels, expert.stored_panels());
    }

    prepare_places(device, experts, input, work);

    const FloatRows sums =
        joined_panels ? prepared.reserve_section_outputs(work.places.size(), joined_panels) : output;
    const int tasks = int(work.task_groups.size());
    const auto multiply = [&](int task, int thread) {
        const int next_task = std::min(task + 1, tasks - 1);
        const auto &group = work.groups[work.task_groups[task]],
                   &next_group = work.groups[work.task_groups[next_task]];
        const auto next = experts[next_group.expert].stored_panel(next_task - next_group.first_task);
        const uint8_t* const next_panel = next.data();
        const Linear& expert = experts[group.expert];
        Product product = expert.product(task - group.first_task, group.input, 0, group.rows,
                                         (expert.needs_finishing() ? sums : output).from(group.first_place));
        product.ahead = {&next_panel, 1, next.size()};
        run_product(device, product, thread);
    };
    device.pool.run(tasks, multiply, upcoming);
    if (!joined_panels) return;

    const int panels = experts[0].matrix().panels();
    device.pool.run(int(work.groups.size()) * panels, [&](int task, int) {
        const auto& group = work.groups[task / panels];
        if (const Linear& expert = experts[group.expert]; expert.needs_finishing())
            expert.finish(device, task % panels, sums.from(group.first_place), group.rows,
                          output.from(group.first_place), nullptr);
    });
}

FloatRows expert_outputs(Device& device, const std::vector<Linear>& experts,
                         const std::optional<Split>& split, const ExpertInput& input, Buffer& memory,
                         PreparedRows& prepared, MixtureWorkspace& work, Upcoming upcoming) {
    const int rows = int(work.places.size());
    const FloatRows own = reserve_rows(split ? work.own_columns : memory, rows, experts[0].output_width());
    multiply_groups(device, experts, input, own, prepared, work, upcoming);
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
                 bool renormalize, std::optional<Split> up_split, std::optional<Split> down_split,
                 Scoring scoring)
    : router_(std::move(router)),
      ups_(std::move(ups)),
      downs_(std::move(downs)),
      chosen_(chosen),
      renormalize_(renormalize),
      up_split_(std::move(up_split)),
      down_split_(std::move(down_split)),
      scoring_(std::move(scoring)) {
    const int experts = router_.output_width();
    bool fits = !router_.adds() && ups_.size() == size_t(experts) && downs_.size() == size_t(experts) &&
                chosen >= 1 && chosen <= experts;
    for (const auto* entries : {&scoring_.choice_bias, &scoring_.gains})
        fits = fits && (entries->empty() || entries->size() == size_t(experts));
    for (int index = 0; fits && index < experts; ++index) {
        const Linear &up = ups_[index], &down = downs_[index];
        fits = up.matrix().gated() && up.input_width() == width() &&
               up.output_width() == ups_[0].output_width() && !down.matrix().gated() && !down.adds() &&
               gives(up, up_split_, down.input_width()) && gives(down, down_split_, width());
        ups_prepare_alike_ = ups_prepare_alike_ && up.prepares_like(ups_[0]);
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
    for (int pick = 0; pick < chosen_; ++pick) {
        chosen_shares[pick] = shares[experts[pick]] / (renormalize_ ? total + scoring_.epsilon : 1);
        if (!scoring_.gains.empty()) chosen_shares[pick] *= scoring_.gains[experts[pick]];
    }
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
        const int count = router_.output_width();
        if (scoring_.is_sigmoid)
            device.kernels.activate_run(Activation::sigmoid, scores.row(row), count, 1, 1, shares);
        else device.kernels.softmax(scores.row(row), count, shares);
        for (size_t expert = 0; expert < scoring_.choice_bias.size(); ++expert)
            scores.row(row)[expert] = shares[expert] + scoring_.choice_bias[expert];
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
void Mixture::combine(Device& device, FloatRows outputs, FloatRows total, bool adds, int rows,
                      const MixtureWorkspace& work, Upcoming upcoming) const {
    const int count = width();
    const auto add = [&](int row, int) {
        float* const sums = total.row(row);
        if (!adds) std::fill_n(sums, count, 0.0f);
        for (int pick = row * chosen_; pick < (row + 1) * chosen_; ++pick) {
            const float *const values = outputs.row(work.places[pick]), share = work.shares[pick];
            for (int i = 0; i < count; ++i) sums[i] += values[i] * share;
        }
    };
    device.pool.run(rows, add, upcoming);
}

void Mixture::run(Device& device, FloatRows routed, FloatRows input, FloatRows total, bool adds, int rows,
                  PreparedRows& prepared, MixtureWorkspace& work, Upcoming upcoming) const {
    // Bounds the workspace. With 8 of 128 experts each still gets 64 rows, enough to hide reading it.
    constexpr int kMostRows = 1024;
    for (int first = 0; first < rows; first += kMostRows) {
        const int count = std::min(kMostRows, rows - first);
        route(device, routed.from(first), count, prepared, work);
        group(work);
        const FloatRows inner =
            expert_outputs(device, ups_, up_split_, {input.from(first), chosen_, ups_prepare_alike_},
                           work.inner, prepared, work, {});
        const FloatRows outputs =
            expert_outputs(device, downs_, down_split_, {inner}, work.outputs, prepared, work, upcoming);
        combine(device, outputs, total.from(first), adds, count, work, upcoming);
    }
}

}  // namespace tokenloom
