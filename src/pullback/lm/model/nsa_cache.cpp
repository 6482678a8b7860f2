#include <pullback/lm/model/nsa_cache.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb::lm {
namespace {

Tensor upcast(const Tensor& x) { return to(x, widened(x.dtype())); }

/// Returns `kept` followed by `fresh`, and keeps only the last `count` tokens of that.
Tensor slide(Tensor& kept, const Tensor& fresh, Index count) {
  Tensor joined = kept.defined() ? concat({kept, fresh}, 1) : fresh;
  kept = joined.narrowed(1, joined.size(1) - count, count).copy();
  return joined;
}

/// [B, Hkv, blocks]: the weight that each group of heads of q [B, 1, Hq, D] puts on `summaries` [B, blocks, Hkv, D].
std::vector<double> importances(const Tensor& q, const Tensor& summaries) {
  const Index batch = q.size(0), heads = summaries.size(2), size = q.cols();
  const Tensor queries = upcast(q).reshaped({batch, heads, q.size(2) / heads, 1, size});
  const Tensor keys = summaries.transposed(1, 2).reshaped({batch, heads, 1, summaries.size(1), size});
  // Unlike a matrix product, this treats every block alike, so equal summaries tie exactly.
  return sum(softmax(sum(queries * keys, -1) / std::sqrt(size)), 2).to_vector();
}

/// The rule of `nsa_select`, for a query in block `own`.
std::vector<Index> choose_blocks(const NsaConfig& m, Index own, std::span<const double> importance) {
  std::vector<Index> chosen, others;
  for (Index j = 0; j <= own; ++j) {
    if (j < m.init_blocks || j > own - m.local_blocks) {
      chosen.push_back(j);
    } else if (j < std::ssize(importance)) {
      others.push_back(j);
    }
  }
  const auto last = others.begin() + std::min(m.top_k - std::ssize(chosen), std::ssize(others));
  std::ranges::nth_element(others, last, {},
                           [&](Index j) { return std::pair(std::isnan(importance[j]) ? 0 : -importance[j], j); });
  chosen.insert(chosen.end(), others.begin(), last);
  std::ranges::sort(chosen);
  return chosen;
}

}  // namespace

void NsaCache::add(const NsaKeys& keys) {
  const Index size = settings_.block_size, length = length_ + keys.ks.size(1);
  const auto summarize = [&](const std::string& name, const Tensor& fresh) {
    const Tensor terms = slide(state_[name + "_terms"], fresh, length % size);
    const Index blocks = terms.size(1) / size;
    if (blocks == 0) return;
    const Shape by_block{terms.size(0), blocks, size, terms.size(2), terms.size(3)};
    append_to_kv_cache(state_[name], mean(terms.narrowed(1, 0, blocks * size).reshaped(by_block), 2),
                       complete_blocks());
  };
  summarize("kc", keys.kc);
  summarize("vc", keys.vc);
  append_to_kv_cache(state_["ks"], keys.ks, length_);
  append_to_kv_cache(state_["vs"], keys.vs, length_);
  slide(state_["kw"], keys.kw, std::min(length, settings_.window));
  slide(state_["vw"], keys.vw, std::min(length, settings_.window));
  length_ = length;
}

Tensor NsaCache::attend(const Tensor& q, const NsaKeys& keys, const Tensor& gate_logits) {
  Tensor o = empty(q.shape(), q.options());
  for (Index t = 0; t < q.size(1); ++t) {
    const auto now = [t](const Tensor& all) { return all.narrowed(1, t, 1); };
    add({now(keys.kc), now(keys.vc), now(keys.ks), now(keys.vs), now(keys.kw), now(keys.vw)});
    assign(now(o), attend_newest(now(q), now(gate_logits)));
  }
  return o;
}

Tensor NsaCache::attend_newest(const Tensor& q, const Tensor& gate_logits) const {
  const Tensor gates = sigmoid(upcast(gate_logits));
  const auto branch = [&](Index b, const Tensor& k, const Tensor& v) {
    return gates.narrowed(-1, b, 1) * attention(q, k, v);
  };
  const Tensor rows = selected_rows(q);
  const auto selected = [&](const char* name) { return embedding(state_.at(name).as_matrix(), rows); };
  Tensor o = branch(2, state_.at("kw"), state_.at("vw"));
  if (rows.numel() > 0) o = o + branch(1, selected("ks"), selected("vs"));
  if (complete_blocks() > 0) o = o + branch(0, summaries("kc"), summaries("vc"));
  return o;
}

/// [B, tokens, Hkv]: where the selected tokens lie among the rows of the kept keys. Every head selects as many.
Tensor NsaCache::selected_rows(const Tensor& q) const {
  const Tensor& keys = state_.at("ks");
  const Index batch = keys.size(0), room = keys.size(1), heads = keys.size(2);
  const Index size = settings_.block_size, blocks = complete_blocks();
  const std::vector<double> all = blocks > 0 ? importances(q, summaries("kc")) : std::vector<double>();
  std::vector<Index> rows;
  Index count = 0;
  for (Index i = 0; i < batch * heads; ++i) {
    for (const Index j : choose_blocks(settings_, (length_ - 1) / size, std::span(all).subspan(i * blocks, blocks))) {
      for (Index t = j * size; t < std::min((j + 1) * size, length_); ++t) {
        rows.push_back((i / heads * room + t) * heads + i % heads);
      }
    }
    if (i == 0) count = std::ssize(rows);
  }
  return tensor(rows, {batch, heads, count}, q.device()).transposed(1, 2);
}

}  // namespace pb::lm
