// What an op is to a program, and what the ops of one program share.
#pragma once

#include "cache/drafts.h"
#include "cache/retained_rows.h"
#include "ops/adapter.h"
#include "ops/attention.h"
#include "ops/mixture.h"
#include "runtime/stopwatch.h"

namespace tokenloom {

// Some columns of a slot, which has a float row for each token of the step.
struct Value {
    int slot, first, width;

    Value columns(int offset, int count) const {
        if (offset < 0 || count < 1 || count > width - offset)
            throw std::out_of_range("the columns are outside their value");
        return {slot, first + offset, count};
    }
};

struct Slot {
    int width;
    Buffer memory;

    FloatRows rows() const { return {memory.data<float>(), row_stride(width)}; }
};

struct Workspace {
    explicit Workspace(std::shared_ptr<Device> device) : device(std::move(device)) {}

    FloatRows operator[](Value value) const {
        const FloatRows rows = slots[value.slot].rows();
        return {rows.data + value.first, rows.stride};
    }

    void check(Value value, int width) const {
        if (value.width != width || value.first + width > slots.at(value.slot).width)
            throw std::invalid_argument("a value does not fit its op");
    }

    // For an op that writes whole vectors, and so past its last column.
    void check_whole_slot(Value value, int width) const {
        check(value, width);
        check(value, slots[value.slot].width);
    }

    size_t add_kept_rows() {
        kept_rows.emplace_back();
        return kept_rows.size() - 1;
    }

    std::shared_ptr<Device> device;
    PagePool pages;
    std::vector<Slot> slots;
    std::vector<const Linear*> linears;  // by the number that an adapter gives
    std::optional<Attention> attention;
    std::optional<RetainedRows> retained;
    Adapters adapters;
    PreparedRows prepared;
    MixtureWorkspace mixture;
    KeyMasks masks;
    bool masks_next_attention = false;  // while ops join
    Drafts drafts;
    std::vector<Buffer> kept_rows;  // by recurrent layer: its inputs for the drafts
    Buffer delta_rows;
    Stopwatch stopwatch{device->pool};
};

struct Step {
    const Batch& batch;
    int rows;           // fewer than the batch's, once only its outputs are left to compute
    Upcoming upcoming;  // the next weights to be multiplied
};

class Op {
  public:
    virtual ~Op() = default;

    // Called once, as the program is completed. It checks whatever `run` relies on, and reserves its scratch.
    virtual void join(Workspace& work) = 0;
    virtual void run(Workspace& work, const Step& step) const = 0;
    // Advances the op's states, if it has any, over drafts of the last step.
    virtual void accept(Workspace&, std::span<const Draft>) const {}

    // Whether it needs every row of the batch in its place, rather than only the rows that are outputs.
    virtual bool needs_all_rows() const { return false; }
    virtual std::optional<Upcoming> weights() const { return {}; }
};

}  // namespace tokenloom
