// Each column's weighted sum over a sequence's latest tokens. The state is the inputs before the last.
#pragma once

#include "cache/drafts.h"
#include "cache/page_pool.h"
#include "runtime/device.h"

namespace tokenloom {

class Convolution {
  public:
    // `weights` has a row of taps for each column, oldest first. `bias` may be empty.
    Convolution(int width, std::span<const float> weights, std::span<const float> bias,
                Activation activation);

    // The bytes of each piece of a state.
    static std::vector<size_t> pieces(int width, int taps);

    int width() const { return width_; }
    void join(PagePool& pages);
    // The inputs of drafts go to `kept`, for `accept`. It writes whole vectors.
    void run(Device& device, const PagePool& pages, const Batch& batch, const Drafts& drafts, FloatRows input,
             FloatRows output, Buffer& kept) const;
    void accept(Device& device, const PagePool& pages, std::span<const Draft> drafts,
                const Buffer& kept) const;

  private:
    class History;

    int blocks() const { return int(blocks_.size()); }

    int width_, taps_;
    Activation activation_;
    std::vector<std::vector<float>> blocks_;  // of columns, each as `ConvolvedRow::weights`
    int first_piece_ = 0;
};

}  // namespace tokenloom
