// Rows picked from a table: by token for embeddings, or by position, segment or token id.
#pragma once

#include <optional>
#include <variant>

#include "ops/matrix.h"
#include "runtime/group.h"

namespace tokenloom {

// A checkpoint's rows as they are. Reading one from a Matrix, where it is a lane, takes far longer.
class Table {
  public:
    Table(std::shared_ptr<Device> device, const Rows& rows, const OnRows& on_rows = {});
    const Rows& rows() const { return rows_; }

  private:
    std::shared_ptr<Device> device_;
    Rows rows_;
};

// `token` is for the embeddings, which a span's own may replace. `id` is for any other table of tokens.
enum class LookupBy { token, position, segment, id };

class Lookup {
  public:
    using Source = std::variant<std::shared_ptr<Matrix>, std::shared_ptr<Table>>;

    // Each row is multiplied by `gains` as it is read. Rows of positions and segments are added onto
    // the output if `adds`. With a `split`, the source is this shard's run of a table of tokens.
    Lookup(Source source, std::span<const float> gains, LookupBy by, std::optional<Split> split = {},
           bool adds = true);

    int width() const { return int(gains_.size()); }
    bool embeds() const { return by_ == LookupBy::token; }
    size_t scratch_bytes() const { return row_scratch_bytes(width()) + gains_.size() * 4; }
    void run(Device& device, const Batch& batch, FloatRows output) const;

  private:
    bool reads_tokens() const { return by_ == LookupBy::token || by_ == LookupBy::id; }
    std::vector<int> indices(const Batch& batch) const;
    void read(Device& device, int index, float* values, uint8_t* scratch) const;
    void place_embeds(const Span& span, FloatRows output) const;

    Source source_;
    int count_;
    std::vector<float> gains_;
    LookupBy by_;
    std::optional<Split> split_;
    bool adds_;
};

}  // namespace tokenloom
