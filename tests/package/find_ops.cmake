# Op discovery in headers that are not formatted as ours are. Run with `cmake -P`, in a scratch folder.
cmake_minimum_required(VERSION 3.22)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/PullbackFindOps.cmake)

function(expect ops code)
  string(REPLACE "\n" "\r\n" with_crlf "${code}")
  foreach(form code with_crlf)
    file(WRITE op.h "${${form}}")
    pullback_find_ops(found op.h)
    if(NOT found STREQUAL ops)
      message(SEND_ERROR "expected \"${ops}\", but found \"${found}\" in:\n${code}")
    endif()
  endforeach()
endfunction()

expect("A" [[struct A{In<"N">x;PB_OP("a",x);};]])
expect("a::b::C;a::D;E" [[
namespace a
{
	inline namespace b {
		class C final
		{
		public:
			PB_OP ("c", x);
		};
	}
	struct alignas(16) D : Base<int, 2> { void f() { if (x) { g({1, 2}); } } PB_OP("d", x); };
}
namespace { struct E { struct Options { int n; }; enum class Kind : char { one }; PB_OP("e", x); }; }
]])
expect("Real" [=[
// struct InComment { PB_OP("no", x); }; it's a "comment
/* struct InBlock {
     PB_OP("no", x); }; **/
#define MAKE(T) struct T { \
  PB_OP("no", x); };
struct Plain { const char* s = "}\" PB_OP(no); // {"; char open = '{', quote = '"', tick = '\''; int n = 1'000, a[2]; };
const char* raw = R"(" } struct InRaw { PB_OP("no", x); )";
struct [[nodiscard]] Real { PB_OP("real", x); };
]=])
expect("Outer::Inner;n::Up;Down" [[
namespace n {
template <class F, int N = 2> struct Family { using Self = Family<F>; PB_OP(F::name, x); };
template <class T> T helper(T t) { return t; }
using Up = Family<up>;
using List = std::vector<Up>;
template <class F> using Partial = Family<F, 3>;
}
struct Outer { public: struct Inner { PB_OP("inner", x); }; };
using Down =
    ::n :: Family <down>;
]])
expect("" "template <class T> struct OnlyTemplate { PB_OP(\"t\", x); };")
expect("" "")
