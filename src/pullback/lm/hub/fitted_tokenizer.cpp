#include <pullback/lm/chat/tagged_message.h>
#include <pullback/lm/hub/fitted_tokenizer.h>

namespace pb::lm {
namespace {

class FittedTokenizer : public Tokenizer {
 public:
  FittedTokenizer(std::shared_ptr<const Tokenizer> whole, Index size) : whole_(std::move(whole)), size_(size) {}

  Index size() const override { return size_; }
  std::optional<Token> start_of_text() const override { return whole_->start_of_text(); }
  Token end_of_text() const override { return whole_->end_of_text(); }
  std::string decode(std::span<const Token> tokens) const override { return whole_->decode(tokens); }
  std::string decode_part(std::span<const Token> tokens) const override { return whole_->decode_part(tokens); }
  std::string definition() const override { return whole_->definition(); }

 private:
  std::vector<Token> encode_as(std::string_view text, TextKind kind) const override {
    std::vector<Token> tokens = whole_->encode(text, kind);
    for (const Token& token : tokens) {
      if (token < size_) continue;
      fail<InputError>("the text holds ", decode({&token, 1}), ", which is token ", token, ", but the model has only ",
                       size_, "; take it out of the text");
    }
    return tokens;
  }

  std::shared_ptr<const Tokenizer> whole_;
  Index size_;
};

}  // namespace

std::shared_ptr<const Tokenizer> fit_tokenizer(std::shared_ptr<const Tokenizer> tokenizer, Index vocabulary) {
  if (tokenizer->size() <= vocabulary) return tokenizer;
  for (auto token = static_cast<Token>(vocabulary); token < tokenizer->size(); ++token) {
    const std::string spelling = tokenizer->decode({&token, 1});
    const bool is_needed = token == tokenizer->end_of_text() || token == tokenizer->start_of_text();
    require<InputError>(!is_needed && marker_size(spelling) == spelling.size(), "the tokenizer has ", tokenizer->size(),
                        " tokens, but the model only ", vocabulary);
  }
  return std::make_shared<FittedTokenizer>(std::move(tokenizer), vocabulary);
}

}  // namespace pb::lm
