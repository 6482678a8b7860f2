#include <pullback/core/scoped.h>
#include <pullback/lm/chat/jinja/lexer.h>
#include <pullback/lm/chat/jinja/parser.h>
#include <pullback/lm/text/strings.h>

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
  static void check_height(const Node& node) {
    require<InputError>(node.height <= max_height, "an expression chains more than ", max_height, " operations");
  }
  static void attach(Node& parent, Node child) {
    parent.height = std::max(parent.height, child.height + 1);
    check_height(parent);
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
        attach(node, wrap(Type::output, tuple(&Parser::expression)));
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

  /// A body with variables of its own, which `break` cannot leave, and its closing tag.
  Node enclosed(std::string_view end) {
    const Scoped outside(in_loop_, false);
    Node node = body({end});
    node.type = Type::scope;
    take();
    return node;
  }

  /// Any filters, then the body whose output they take.
  Node captured(std::string_view end, bool starts_with_filter) {
    std::vector<Node> filters;
    while (std::exchange(starts_with_filter, false) || accept("|")) filters.push_back(filter(literal()));
    Node node = wrap(Type::capture, enclosed(end));
    for (Node& outer : filters) {
      outer.height = std::max(outer.height, node.height + 1);
      outer.children[0] = std::move(node);
      node = std::move(outer);
      check_height(node);
    }
    return node;
  }

  Node statement() {
    const std::string& tag = name();
    if (tag == "if") return branch();
    if (tag == "for") return loop();
    if (tag == "set") return assignment();
    if (tag == "macro") return definition();
    if (tag == "call") return call_block();
    if (tag == "with") return with();
    if (tag == "filter") return wrap(Type::output, captured("endfilter", true));
    if (tag == "generation") return wrap(Type::generation, enclosed("endgeneration"));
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
    Node node = wrap(Type::loop, tuple(&Parser::target));
    expect("in");
    attach(node, tuple(&Parser::disjunction));
    attach(node, accept("if") ? expression() : literal(Value::boolean(true)));
    if (sees({"recursive"})) node.name = take();
    {
      const Scoped inside(in_loop_, true);
      attach(node, body({"else", "endfor"}));
    }
    attach(node, accept("else") ? body({"endfor"}) : make(Type::block));
    take();
    return node;
  }

  Node target() {
    const auto nested = nest();
    if (accept("(")) {
      Node node = tuple(&Parser::target);
      expect(")");
      return node;
    }
    Node node = make(Type::variable, name());
    if (!accept(".")) return node;
    node = wrap(Type::attribute, std::move(node));
    attach(node, literal(Value(name())));
    return node;
  }

  Node assignment() {
    Node node = wrap(Type::assign, tuple(&Parser::target));
    attach(node, accept("=") ? tuple(&Parser::expression) : captured("endset", false));
    return node;
  }

  /// One assignment to a tuple, since no value may see the names before it.
  Node with() {
    Node targets = make(Type::sequence, "("), values = targets;
    while (peek().type != Lex::close) {
      if (!targets.children.empty()) expect(",");
      attach(targets, target());
      expect("=");
      attach(values, expression());
    }
    Node assign = wrap(Type::assign, std::move(targets));
    attach(assign, std::move(values));
    Node node = wrap(Type::scope, std::move(assign));
    attach(node, body({"endwith"}));
    take();
    return node;
  }

  /// A macro with no body yet, from the parameters in brackets, if any follow.
  Node signature(const std::string& macro_name) {
    Node node = make(Type::macro, macro_name);
    if (!accept("(")) return node;
    while (more(node.names.empty(), ")")) {
      node.names.push_back(name());
      attach(node, accept("=") ? expression() : literal(Value::undefined(node.names.back())));
    }
    return node;
  }

  Node definition() {
    Node macro = signature(name());
    attach(macro, enclosed("endmacro"));
    Node node = wrap(Type::assign, make(Type::variable, macro.name));
    attach(node, std::move(macro));
    return node;
  }

  /// The body is a macro, which is passed as `caller`.
  Node call_block() {
    Node caller = signature("caller"), call = expression();
    require<InputError>(call.type == Type::call, "{% call %} needs a call");
    attach(caller, enclosed("endcall"));
    call.names.emplace_back("caller");
    attach(call, std::move(caller));
    return wrap(Type::output, std::move(call));
  }

  /// One item, or a tuple of several with no brackets.
  Node tuple(Node (Parser::*item)()) {
    Node node = (this->*item)();
    if (!sees({","})) return node;
    node = wrap(Type::sequence, std::move(node), "(");
    while (accept(",") && peek().type != Lex::close && !sees({")", "in", "="})) attach(node, (this->*item)());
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
  Node product() { return chain(Type::binary, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(Type::binary, {"**"}, &Parser::filtered); }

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
    node = wrap(Type::comparison, std::move(node));
    while (compares()) {
      const std::string negation = accept("not") ? "not " : "";
      node.names.push_back(negation + take());
      attach(node, sum());
    }
    return node;
  }

  Node filtered() {
    Node node = signed_value();
    while (sees({"|", "is"})) node = take() == "|" ? filter(std::move(node)) : test(std::move(node));
    return node;
  }

  /// As in Jinja, an unknown filter or test is an error only if it is reached.
  Node filter(Node subject) {
    Node node = wrap(Type::filter, std::move(subject), name());
    node.builtin = find_filter(node.name);
    return with_arguments(std::move(node));
  }

  Node test(Node subject) {
    const bool negated = accept("not");
    Node node = wrap(Type::test, std::move(subject), name());
    node.builtin = find_test(node.name);
    if (peek().type == Lex::string || peek().type == Lex::number || sees({"[", "{"}) ||
        (peek().type == Lex::name && !sees({"else", "or", "and"}))) {
      node.names.emplace_back();
      attach(node, postfixed());
    } else {
      node = with_arguments(std::move(node));
    }
    return negated ? wrap(Type::negation, std::move(node)) : std::move(node);
  }

  Node signed_value() {
    if (!sees({"-", "+"})) return postfixed();
    const auto nested = nest();
    Node node = wrap(Type::binary, literal(Value::integer(0)), take());
    attach(node, signed_value());
    return node;
  }

  Node postfixed() {
    Node node = primary();
    while (sees({".", "[", "("})) {
      if (sees({"("})) {
        node = with_arguments(wrap(Type::call, std::move(node)));
      } else if (take() == "[") {
        node = subscript(std::move(node));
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
  bool more(bool is_first, std::string_view closer) {
    if (!is_first && !sees({closer}) && !accept(",")) unexpected("',' or " + quote(closer));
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
      while (more(node.children.empty(), node.name == "(" ? ")" : "]")) {
        attach(node, expression());
        if (node.name == "(" && node.children.size() == 1 && accept(")")) return std::move(node.children[0]);
      }
      return node;
    }
    if (accept("{")) {
      Node node = make(Type::object);
      while (more(node.children.empty(), "}")) {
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
    return make(Type::variable, word);
  }

  static Value number(std::string spelling) {
    std::erase(spelling, '_');
    const char *first = spelling.data(), *last = first + spelling.size();
    std::int64_t integer = 0;
    double real = 0;
    const bool whole = spelling.find_first_of(".eE") == std::string::npos;
    const auto result = whole ? std::from_chars(first, last, integer) : std::from_chars(first, last, real);
    require<InputError>(result.ec == std::errc(), "the number ", excerpt(spelling), " is out of range");
    return whole ? Value::integer(integer) : Value::real(real);
  }

  /// Adds the arguments in brackets, if any follow.
  Node with_arguments(Node node) {
    if (!accept("(")) return node;
    while (more(node.names.empty(), ")")) {
      const bool is_named = sees({"="}, 1);
      node.names.push_back(is_named ? name() : sees({"*", "**"}) ? take() : "");
      if (is_named) take();
      attach(node, expression());
    }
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
