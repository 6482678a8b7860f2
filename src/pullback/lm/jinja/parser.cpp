#include <pullback/core/scoped.h>
#include <pullback/lm/jinja/lexer.h>
#include <pullback/lm/jinja/parser.h>
#include <pullback/lm/jinja/strings.h>

#include <algorithm>
#include <charconv>

namespace pb::lm::jinja {
namespace {

using Lex = Lexeme::Type;
using Type = Node::Type;
using Words = std::initializer_list<std::string_view>;

/// Nesting bounds the parser's recursion. Height bounds the evaluator's, and grows along a chain such as a + b + c.
constexpr int max_nesting = 64, max_height = 256;
constexpr std::size_t max_source = std::size_t{1} << 20;

/// Recursive descent, with Jinja's precedence.
class Parser {
 public:
  explicit Parser(std::string_view source) : lexemes_(lex(source)) {}

  Node run() {
    try {
      return block({});
    } catch (InputError& error) {
      error.wrap(text("line ", lexemes_[std::clamp<std::size_t>(at_, 1, lexemes_.size()) - 1].line, ": "));
      throw;
    }
  }

 private:
  const Lexeme& peek(std::size_t ahead = 0) const { return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)]; }
  const std::string& take() { return lexemes_[std::min(at_++, lexemes_.size() - 1)].spelling; }
  bool sees(Words words, std::size_t ahead = 0) const {
    const Lexeme& next = peek(ahead);
    return (next.type == Lex::name || next.type == Lex::symbol) &&
           std::find(words.begin(), words.end(), next.spelling) != words.end();
  }
  bool accept(std::string_view word) {
    if (!sees({word})) return false;
    take();
    return true;
  }
  [[noreturn]] void unexpected(std::string_view wanted) {
    const std::string got = peek().type == Lex::end ? peek().spelling : excerpt(peek().spelling);
    take();
    fail<InputError>("expected ", wanted, ", got ", got);
  }
  void expect(std::string_view word) {
    if (!accept(word)) unexpected(quote(word));
  }
  const std::string& expect(Lex type, std::string_view wanted) {
    if (peek().type != type) unexpected(wanted);
    return take();
  }
  const std::string& name() { return expect(Lex::name, "a name"); }
  void end_tag() { expect(Lex::close, "the end of the tag"); }

  Scoped<int> nest() {
    require<InputError>(nesting_ < max_nesting, "it is nested more than ", max_nesting, " deep");
    return {nesting_, nesting_ + 1};
  }
  static void attach(Node& parent, Node child) {
    parent.height = std::max(parent.height, child.height + 1);
    require<InputError>(parent.height <= max_height, "an expression chains more than ", max_height, " operations");
    parent.children.push_back(std::move(child));
  }
  Node make(Type type, std::string name = {}) const {
    return {.type = type, .line = peek().line, .name = std::move(name)};
  }
  Node wrap(Type type, Node child, std::string name = {}) const {
    Node node = make(type, std::move(name));
    attach(node, std::move(child));
    return node;
  }
  Node literal(Value value = {}) const { return {.line = peek().line, .value = std::move(value)}; }

  /// Stops before the name of a tag in `ends`.
  Node block(Words ends) {
    const auto nested = nest();
    Node node = make(Type::block);
    while (peek().type != Lex::end) {
      const Lex type = peek().type;
      const std::string& spelling = take();
      if (type == Lex::text) {
        attach(node, wrap(Type::output, literal(Value(spelling))));
      } else if (type == Lex::open_output) {
        attach(node, wrap(Type::output, expression()));
        end_tag();
      } else if (sees(ends)) {
        return node;
      } else {
        attach(node, statement());
        end_tag();
      }
    }
    if (ends.size() > 0) unexpected(text("{% ", *std::prev(ends.end()), " %}"));
    return node;
  }

  Node body(Words ends) {
    end_tag();
    return block(ends);
  }

  Node statement() {
    const std::string& tag = name();
    if (tag == "if") return branch();
    if (tag == "for") return loop();
    if (tag == "set") return assignment();
    if (tag == "break" || tag == "continue") {
      require<InputError>(in_loop_, "{% ", tag, " %} is outside a loop");
      return make(Type::jump, tag);
    }
    const bool closes = tag.starts_with("end") || tag == "else" || tag == "elif";
    fail<InputError>("the tag ", excerpt(tag), closes ? " is out of place" : " is not supported");
  }

  Node branch() {
    Node node = make(Type::branch);
    do {
      attach(node, disjunction());
      attach(node, body({"elif", "else", "endif"}));
    } while (accept("elif"));
    attach(node, accept("else") ? body({"endif"}) : make(Type::block));
    take();
    return node;
  }

  Node loop() {
    Node node = make(Type::loop);
    do node.names.push_back(name());
    while (accept(","));
    expect("in");
    attach(node, disjunction());
    attach(node, accept("if") ? expression() : literal(Value::boolean(true)));
    require<InputError>(!accept("recursive"), "a recursive loop is not supported");
    {
      const Scoped inside(in_loop_, true);
      attach(node, body({"else", "endfor"}));
    }
    attach(node, accept("else") ? body({"endfor"}) : make(Type::block));
    take();
    return node;
  }

  Node assignment() {
    Node node = make(Type::assign);
    node.names.push_back(name());
    if (accept(".")) node.names.push_back(name());
    require<InputError>(accept("="), "{% set %} with a block or with several names is not supported");
    attach(node, expression());
    return node;
  }

  Node expression() {
    const auto nested = nest();
    Node node = disjunction();
    while (accept("if")) {
      node = wrap(Type::choice, std::move(node));
      attach(node, disjunction());
      attach(node, accept("else") ? expression() : literal());
    }
    return node;
  }

  Node chain(Type type, Words operators, Node (Parser::*operand)()) {
    Node node = (this->*operand)();
    while (sees(operators)) {
      node = wrap(type, std::move(node), take());
      attach(node, (this->*operand)());
    }
    return node;
  }
  Node disjunction() { return chain(Type::logical, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(Type::logical, {"and"}, &Parser::negation); }
  Node sum() { return chain(Type::binary, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(Type::binary, {"~"}, &Parser::product); }
  Node product() { return chain(Type::binary, {"*", "/", "//", "%"}, &Parser::filtered); }

  Node negation() {
    if (!accept("not")) return comparison();
    const auto nested = nest();
    return wrap(Type::negation, negation());
  }

  Node comparison() {
    const auto compares = [&] {
      return sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1));
    };
    Node node = sum();
    if (!compares()) return node;
    const bool negated = accept("not");
    node = wrap(Type::binary, std::move(node), take());
    attach(node, sum());
    require<InputError>(!compares(), "a chain of comparisons is not supported");
    return negated ? wrap(Type::negation, std::move(node)) : std::move(node);
  }

  Node filtered() {
    Node node = signed_value();
    while (true) {
      if (accept("|")) {
        const Builtin& filter = find_filter(name());
        node = apply(filter, std::move(node), arguments());
      } else if (accept("is")) {
        node = test(std::move(node));
      } else {
        require<InputError>(!accept("**"), "the operator ** is not supported");
        return node;
      }
    }
  }

  Node test(Node subject) {
    const bool negated = accept("not");
    const Builtin& builtin = find_test(name());
    const bool bare = peek().type == Lex::string || peek().type == Lex::number || sees({"[", "{"}) ||
                      (peek().type == Lex::name && !sees({"else", "or", "and"}));
    Node given = bare ? wrap(Type::function, postfixed()) : arguments();
    given.names.resize(given.children.size());
    Node node = apply(builtin, std::move(subject), std::move(given));
    return negated ? wrap(Type::negation, std::move(node)) : std::move(node);
  }

  Node signed_value() {
    if (!accept("-")) return postfixed();
    const auto nested = nest();
    Node node = wrap(Type::binary, literal(Value::integer(0)), "-");
    attach(node, signed_value());
    return node;
  }

  Node postfixed() {
    Node node = primary();
    while (sees({".", "["})) {
      if (take() == "[") {
        node = subscript(std::move(node));
      } else if (sees({"("}, 1)) {
        const Builtin& method = find_method(name());
        node = apply(method, std::move(node), arguments());
      } else {
        node = wrap(Type::attribute, std::move(node));
        attach(node, peek().type == Lex::number ? primary() : literal(Value(name())));
      }
    }
    return node;
  }

  Node subscript(Node owner) {
    Node node = wrap(Type::item, std::move(owner));
    attach(node, sees({":"}) ? literal(Value::none()) : expression());
    if (sees({":"})) {
      node.type = Type::slice;
      for (int i = 0; i < 2; ++i)
        attach(node, accept(":") && !sees({":", "]"}) ? expression() : literal(Value::none()));
    }
    expect("]");
    return node;
  }

  /// Whether another item comes before `closer`, which is taken otherwise.
  bool more(const Node& node, std::string_view closer) {
    if (!node.children.empty() && !sees({closer}) && !accept(",")) unexpected("',' or " + quote(closer));
    return !accept(closer);
  }

  Node primary() {
    if (peek().type == Lex::number) return literal(number(take()));
    if (peek().type == Lex::string) {
      std::string joined;
      while (peek().type == Lex::string) joined += take();
      return literal(Value(std::move(joined)));
    }
    if (sees({"(", "["})) {
      Node node = make(Type::sequence, take());
      while (more(node, node.name == "(" ? ")" : "]")) {
        attach(node, expression());
        if (node.name == "(" && node.children.size() == 1 && accept(")")) return std::move(node.children[0]);
      }
      return node;
    }
    if (accept("{")) {
      Node node = make(Type::object);
      while (more(node, "}")) {
        attach(node, expression());
        expect(":");
        attach(node, expression());
      }
      return node;
    }
    const std::string& word = expect(Lex::name, "a value");
    if (word == "none" || word == "None") return literal(Value::none());
    if (word == "true" || word == "True") return literal(Value::boolean(true));
    if (word == "false" || word == "False") return literal(Value::boolean(false));
    if (!sees({"("})) return make(Type::variable, word);
    Node call = arguments();
    call.name = word;
    return call;
  }

  static Value number(const std::string& spelling) {
    const char *first = spelling.data(), *last = first + spelling.size();
    std::int64_t integer = 0;
    double real = 0;
    const bool whole = spelling.find_first_of(".eE") == std::string::npos;
    const auto result = whole ? std::from_chars(first, last, integer) : std::from_chars(first, last, real);
    require<InputError>(result.ec == std::errc(), "the number ", excerpt(spelling), " is out of range");
    return whole ? Value::integer(integer) : Value::real(real);
  }

  /// The arguments in brackets, if any follow.
  Node arguments() {
    Node node = make(Type::function);
    if (!accept("(")) return node;
    while (more(node, ")")) {
      node.names.push_back(sees({"="}, 1) ? name() : "");
      if (!node.names.back().empty()) take();
      attach(node, expression());
    }
    return node;
  }

  Node apply(const Builtin& builtin, Node subject, Node given) {
    const auto& parameters = builtin.parameters;
    std::vector<Node> slots(parameters.size());
    for (std::size_t i = 0; i < given.children.size(); ++i) {
      const std::string& keyword = given.names[i];
      const std::size_t slot = keyword.empty() ? i : std::ranges::find(parameters, keyword) - parameters.begin();
      require<InputError>(slot < slots.size(), "the argument ", keyword.empty() ? text(i + 1) : excerpt(keyword),
                          " of ", builtin.name, " is not supported");
      slots[slot] = std::move(given.children[i]);
    }
    Node node = wrap(Type::builtin, std::move(subject));
    node.builtin = &builtin;
    for (Node& slot : slots) attach(node, std::move(slot));
    return node;
  }

  std::vector<Lexeme> lexemes_;
  std::size_t at_ = 0;
  int nesting_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Node parse(std::string_view source) {
  require<InputError>(source.size() <= max_source, "it is longer than ", max_source >> 20, " MiB");
  return Parser(source).run();
}

}  // namespace pb::lm::jinja
