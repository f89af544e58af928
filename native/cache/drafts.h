// The spans of a step that leave their states as they are. Recurrent layers keep those rows' inputs, and
// replay the ones that are accepted.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/batch.h"

namespace tokenloom {

struct Draft {
    Span span;
    int first_kept;  // among the rows that a layer keeps
};

class Drafts {
  public:
    void plan(const Batch& batch) {
        clear();
        for (const Span& span : batch.spans) {
            first_kept_.push_back(rows_);
            if (span.is_draft) waiting_.push_back({span, std::exchange(rows_, rows_ + span.rows)});
        }
    }

    void clear() {
        waiting_.clear();
        first_kept_.clear();
        rows_ = 0;
    }

    int rows() const { return rows_; }
    int first_kept(int span) const { return first_kept_[span]; }

    // Takes each span's first row and a count. Gives plain spans of so many rows, each only once.
    std::vector<Draft> accept(const std::vector<std::pair<int, int>>& counts) {
        std::vector<Draft> accepted;
        std::vector<bool> taken(waiting_.size());
        const auto first_row = [](const Draft& draft) { return draft.span.first_row; };
        for (const auto& [row, count] : counts) {
            const size_t index = std::ranges::lower_bound(waiting_, row, {}, first_row) - waiting_.begin();
            if (index == waiting_.size() || first_row(waiting_[index]) != row || taken[index] ||
                !waiting_[index].span.is_draft || count < 0 || count > waiting_[index].span.rows)
                throw std::out_of_range("the rows are not among the last step's drafts");
            taken[index] = true;
            if (!count) continue;
            Span& span = accepted.emplace_back(waiting_[index]).span;
            span.rows = count;
            span.is_draft = false;
            span.snapshots.clear();
        }
        for (size_t index = 0; index < taken.size(); ++index)
            if (taken[index]) waiting_[index].span.is_draft = false;
        return accepted;
    }

  private:
    std::vector<Draft> waiting_;
    std::vector<int> first_kept_;  // by span
    int rows_ = 0;
};

}  // namespace tokenloom
