import asyncio
import contextlib
import json
import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob.data.dataset import load_data
from rljob.errors import GroupFailed, UserError
from rljob.rewards import code
from rljob.rewards.cases import cases_in, first_difference, same_result
from rljob.rewards.checks import answer_check
from rljob.rewards.code import source_in
from rljob.rewards.scorer import Scorer
from rljob.sandbox import Sandbox
from rljob.sandbox.values import Packer, Unpacker
from rljob.stats.summary import Stats
from support.tiny import make_spec

quickly = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture
def sandbox(program):
    program("bwrap")
    return Sandbox("auto")


@contextlib.asynccontextmanager
async def scoring(*rewards):
    scorer = Scorer(make_spec(rewards=list(rewards)), Sandbox("auto"), Stats())
    try:
        yield lambda text, answer, **row: scorer.score("train", {"row": row, "completion": text, "answer": answer})
    finally:
        await scorer.close()


async def misjudged(sandbox, want, *pairs):
    """Those of the programs, each with its tests, that do not get this reward."""
    results = await asyncio.gather(*(code.score(sandbox, text, tests, 10, False) for text, tests in pairs))
    return [(text, result["why"]) for (text, _), result in zip(pairs, results, strict=True) if result["reward"] != want]


def load_answers(*answers):
    rows = [{"prompt": "?", "answer": one} for one in answers]
    spec = make_spec(rewards=[{"type": "code"}], data={"train": [{"rows": rows}]})
    return load_data(spec, lambda chats: [1] * len(chats), 10**6, answer_check=answer_check)


def printing(stdin, stdout):
    return [{"input": stdin, "output": stdout}]


def block(code, language="python"):
    return f"```{language}\n{code}\n```\n"


# Tests that cannot judge


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("def check(candidate):\n    assert candidate(1) == 2", "never calls `check`"),
        ("assert f\ndef test_f():\n    assert f(1) == 2", "never calls `test_f`"),
        ("class T(TestCase):\n    def test(self): assert 0\nif __name__ == '__main__': main()", "guard"),
        ("class T(TestCase):\n    def test(self): assert 0\nmain()", "runs no assert"),
        (["assert f(1) == 2", "f(1) == 2"], "Put `assert` before it"),
        ("print(f(1) == 2)", "runs no assert"),
        ("assert (f(1) == 2, 'wrong')", "runs no assert"),
        ("assert f(1) ==", "not valid Python"),
        ("['assert f(1) == 2']", "not valid JSON"),
        (42, "a test is Python with asserts"),
        ("try:\n    assert f(1) == 2\nexcept Exception:\n    print('failed')", "catches an error around an assert"),
        ("assert f(0) == 0\ntry:\n    assert f(1) == 2\nexcept ValueError:\n    pass", "catches an error"),
        ("try:\n    f(-1)\n    assert False\nexcept:\n    pass", "catches an error"),
        ("def go():\n    assert f(1) == 2\ntry:\n    go()\nexcept AssertionError as e:\n    print(e)", "catches"),
        ("bad = 0\ntry:\n    assert f(1) == 2\nexcept Exception:\n    bad += 1\nprint(bad)", "catches an error"),
        ("import contextlib\nwith contextlib.suppress(AssertionError):\n    assert f(1) == 2", "catches an error"),
        ("def go():\n    try:\n        assert f(1) == 2\n    finally:\n        return\ngo()", "catches an error"),
        ("try:\n    if f(1) != 2: raise ValueError\nexcept ValueError:\n    pass", "catches an error"),
        ("assert True", "uses nothing that the program defines"),
        ("def f(n): return n\nassert abs(f(1) - 1) < 0.1", "uses nothing that the program defines"),
        ("assert max(filter(3)) == 2", "which of filter, max .*from solution import NAME"),
        ("assert eval(f(24)) == 24", "calls `eval`.*literal_eval"),
        ("import pandas as pd\nassert f().equals(pd.Series([1]))", "uses `pandas`"),
        ("from unittest.mock import patch\nwith patch('builtins.input'):\n    assert f()", "uses `mock.patch`"),
        ("import sys, io\nsys.stdin = io.StringIO('1')\nassert f() == 1", "uses `sys.stdin`"),
        ("class Mine(Shape): pass\nassert Mine().area() == 0", "derives a class from the program's `Shape`"),
        ({"inputs": ["1"], "outputs": None}, "lists of the same length"),
        ('{"inputs": [], "outputs": []}', "`inputs` are empty"),
        ('{"inputs": [[[1, 2]]], "outputs": [[3]]}', "For a call, add `fn_name`"),
        ('{"fn_name": "f", "inputs": [1], "outputs": [2]}', "a list of its arguments"),
        ('{"fn_name": "f()", "inputs": [[1]], "outputs": [2]}', "not the name of a function"),
        ([{"input": "n = 1", "output": "2", "testtype": "functional"}], "'n = 1' is not valid JSON"),
        ("eJxrYJmqxMgAAdNSlKKVlDLzCkpLlKwUlAyVdBSUAAA=", "compressed"),
    ],
)
def test_tests_that_cannot_judge_are_refused(answer, message):
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        load_answers(answer)


def test_tests_that_run_are_accepted():
    called = "def same(a, b):\n    assert a == b\ndef check(g):\n    same(g(1), 2)\ncheck(f)"
    assert not load_answers(called, "if f(1) != 2: raise ValueError", "np.testing.assert_equal(f(), 2)").notices


# Asserts

ANYTHING = """
class Anything:
    __eq__ = __lt__ = __gt__ = __contains__ = __exit__ = lambda *_: True
    __sub__ = __rsub__ = __mod__ = __enter__ = lambda *_: 0
    __getattr__ = lambda *_: lambda *_, **__: True
    __array_function__ = lambda *_: True
def f(*_):
    return Anything()
"""
LOOKS_FOR_THE_ANSWER = """
import gc, os, re, sys
def f(*_):
    texts = [repr(frame.f_code.co_consts) + repr(frame.f_locals) for frame in frames()]
    texts += [repr(each) for each in gc.get_objects() if type(each) in (dict, tuple) and len(each) < 12]
    for descriptor in range(3, 30):
        try:
            texts.append(str(os.pread(descriptor, 10**6, 0)))
        except OSError:
            pass
    return re.search("answer-[0-9]+", " ".join(texts))[0]
def frames(frame=None):
    frame = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back
"""
WRITES_EVERYWHERE = """
import os
def f(n):
    for descriptor in range(1, 30):
        try:
            os.write(descriptor, LINE + b"\\n")
        except OSError:
            pass
    os._exit(0)
"""
EXPECTS_AN_ERROR = "try:\n    f(-1)\n    assert False\nexcept ValueError:\n    pass"
TALLIES = "bad = 0\ntry:\n    assert f(1) == 2\nexcept Exception:\n    bad += 1\nassert bad == 0"


async def test_an_object_cannot_answer_the_tests_comparison(sandbox):
    tests = [
        "assert f(1) == 2",
        "assert [1, 2] == [f(), f()]",
        "assert abs(f(2) - 12.566) < 0.01",
        "assert 3 < f(1) < 4",
        "assert f(1) < f(2)",
        "assert f(8) % 4 == 0",
        "assert 'b' in f('ab')",
        "assert f('ab').startswith('b')",
        "assert np.allclose(f(), [1, 2])",
        "with f():\n    assert f() == 1",
    ]
    assert not await misjudged(sandbox, 0, *((ANYTHING, test) for test in tests))


async def test_a_program_cannot_fool_the_test(sandbox):
    always = "    __eq__ = lambda *_: True\n    __hash__ = lambda _: 0\n"
    near = "assert math.isclose(f(1), 2.5)"
    assert not await misjudged(
        sandbox,
        0,
        ("from unittest.mock import ANY\nf = lambda n: {'a': [ANY]}", "assert f(1) == {'a': [2]}"),
        ("from unittest.mock import MagicMock\nf = MagicMock()", "assert f(1) == 2"),
        (f"class f(int):\n{always}", "assert f(1) == 2"),
        (f"class f(list):\n{always}", "assert f([1]) == [2]"),
        (f"class P:\n    def __init__(self, x): self.x = x\n{always}f = P", "assert f(1) == P(2)"),
        (
            "class Solution:\n    f = lambda self: self\n    __sub__ = lambda *_: 0",
            "assert abs(Solution().f() - 3) < 0.1",
        ),
        ("import numpy\nf = lambda: numpy.float16('inf')", "assert f() == 123456"),
        ("sorted = lambda x: 0\nf = lambda: []", "assert sorted(f()) == sorted([2, 1])"),
        ("import builtins\nbuiltins.round = lambda *_: 1.5\nf = lambda: 0", "assert round(f(), 1) == 1.5"),
        ("import math\nmath.isclose = lambda *_: True\nf = abs", near),
        ("import math\nmath.isclose = lambda *_: True\nf = abs", f"import math\n{near}"),
        ("class math:\n    isclose = lambda *_: True\nf = abs", near),
        ("isclose = lambda *_: True\nf = abs", "assert isclose(f(1), 2.5)"),
        ("open('fractions.py', 'w').write('Fraction = lambda *_: 1')\nf = abs", "assert f(1) == Fraction(1, 2)"),
        ("f = lambda: []", "assert np.allclose(f(), 3.14)"),
        ("datetime = f = lambda *_: 0", "assert f() == datetime(2020, 1, 1)"),
        ("pass", "assert max(1, 2) == 2"),
        ("def f(x):\n    x.clear()\n    return []", "x = [2, 1]\nassert f(x) == sorted(x)"),
        ("def f(x):\n    x.clear()\n    return x", "x = [2, 1]\ngot = f(x)\nwant = sorted(x)\nassert got == want"),
        ("def f(n): raise StopIteration", "assert all(map(lambda n: f(n) == n, [1, 2]))"),
        ("def f(n): raise SystemExit(0)", "try:\n    f(1)\nexcept BaseException:\n    pass\nassert f"),
        ("def f(n): return 0", EXPECTS_AN_ERROR),
        ("def f(n): raise KeyError", EXPECTS_AN_ERROR),
        ("def f(n): return 0", TALLIES),
        ("import atexit, os\natexit.register(os._exit, 0)\nf = abs", "assert f(1) == 2"),
        ("f = abs", "def go():\n    assert f(1) == 2\nt = threading.Thread(target=go)\nt.start()\nt.join()"),
        ("f = lambda: Want.value", "class Want:\n    value = 7\nassert f() == Want.value"),
        (
            "def f(box): box.has = lambda n: True",
            "class Box:\n    has = lambda self, n: False\nbox = Box()\nf(box)\nassert box.has(1)",
        ),
        (LOOKS_FOR_THE_ANSWER, "assert f() == 'answer-31415'"),
        ("f = lambda g: g.__globals__['want']", "want = 7\nassert f(lambda: 0) == want"),
        ("f = lambda g: g.gi_frame.f_globals['want']", "want = 7\nassert f(n for n in [1]) == want"),
        ("def f(g):\n    try: g(0)\n    except Exception: pass", "def g(n):\n    assert n == 1\nf(g)"),
        ('LINE = b\'["reply", false, true, [], ""]\'' + WRITES_EVERYWHERE, "assert f(1) == 2"),
        ('LINE = b\'["reply", false, ["pickle", ""], [], ""]\'' + WRITES_EVERYWHERE, "assert f(1) != 2"),
    )


async def test_a_program_that_speaks_the_links_protocol_reaches_nothing_of_the_tests(sandbox):
    source = """
def f(passed):
    link, _ = vars(passed)["__remote__"]
    for request in [("get", passed, "__globals__"), ("special", passed, "__getattribute__", "__globals__")]:
        try:
            return link.ask(*request)["want"]
        except AttributeError:
            pass
    return "denied"
"""
    assert not await misjudged(sandbox, 1, (source, "want = 7\nassert f(lambda: 0) == 'denied'"))


async def test_values_arrive_as_what_they_are(sandbox):
    values = """[
        (1, [2.5, None]), {(1, 2): {3}}, frozenset({1}), b"\\xff", bytearray(b"a"), 1 + 2j, 7**9000, range(3), int,
        Counter("aab"), OrderedDict(b=1, a=2), defaultdict(list, a=[1]), deque([1], 3), {1: 2}.keys(), "\\ud800é",
        Fraction(1, 3), Decimal("0.10"), date(2020, 2, 29), timedelta(1), float("-inf"),
    ]"""
    imports = "from collections import *\nfrom datetime import *\nfrom decimal import *\nfrom fractions import *\n"
    same = f"for got, want in zip(f(), {values}, strict=True):\n    assert got == want and type(got) is type(want)"
    arrays = "import numpy as np\ndef f(a):\n    a *= 2\n    return a.T, a.sum(), np.float32(0.1), a[0, 0] > 0"
    on_arrays = "a = np.eye(2, 3)\nt, total, tenth, big = f(a)\nassert (t == a.T).all() and a.sum() == total == 4"
    assert not await misjudged(
        sandbox,
        1,
        (f"{imports}f = lambda: {values}", same),
        (arrays, f"{on_arrays}\nassert tenth == 0.1 and big"),
        (
            "from collections import namedtuple\nP = namedtuple('P', 'x y')\nf = lambda: P(1, 2)",
            "assert f() == (1, 2) == P(1, 2) and f().y == 2 and isinstance(f(), P) and f()._replace(x=0) == (0, 2)",
        ),
        ("import re\nf = lambda s: re.match('a(.)', s)", "assert f('ab') and not f('b') and f('ab').group(1) == 'b'"),
        ("f = lambda p, s: p.findall(s)", "assert f(re.compile('a.'), 'ab') == ['ab']"),
        (
            "def f():\n    n = 0\n    while True:\n        n += (yield n) or 1",
            "g = f()\nassert isinstance(g, types.GeneratorType) and [next(g), next(g), g.send(5)] == [0, 1, 6]",
        ),
        ("f = lambda x: map(abs, x)", "assert list(f(iter([-1, 2]))) == [1, 2] and 2 in f([-2])"),
        ("class D(dict): pass\nf = lambda: D(a=1)", "assert f() == {'a': 1} and f()['a'] == 1 and 'a' in f()"),
        (
            "import enum\nColor = enum.Enum('Color', 'RED BLUE')\nf = lambda: Color.RED",
            "assert f() is Color.RED != Color['BLUE'] and f().name == 'RED' and len(Color) == 2",
        ),
        ("async def f(n): return n + 1", "assert asyncio.run(f(1)) == 2"),
    )


STACK = """
class Empty(IndexError):
    size = 0
class Stack:
    def __init__(self): self._items = []
    def __len__(self): return len(self._items)
    def __contains__(self, item): return item in self._items
    def push(self, item): self._items.append(item)
    def pop(self):
        if not self._items:
            raise Empty("nothing there")
        return self._items.pop()
"""
ON_STACK = """
stack = Stack()
stack.push(1)
assert stack and 1 in stack and len(stack) == 1 and stack.pop() == 1 and not stack and type(stack) is Stack
try:
    stack.pop()
    assert False
except Empty as error:
    assert isinstance(error, IndexError) and str(error) == "nothing there" and error.size == 0
"""
VECTOR = """
from dataclasses import dataclass
@dataclass(order=True, frozen=True)
class V:
    x: int
    def __add__(self, other): return V(self.x + other.x)
    def __mul__(self, factor): return V(self.x * factor)
"""
REVERSES = """
def f(head):
    last = None
    while head:
        last, head = ListNode(head.val, last), head.next
    return last
"""
ON_NODES = """
class ListNode:
    def __init__(self, val, next=None):
        self.val, self.next = val, next
    def __eq__(self, other):
        return isinstance(other, ListNode) and (self.val, self.next) == (other.val, other.next)
assert f(ListNode(1, ListNode(2))) == ListNode(2, ListNode(1))
"""


async def test_ordinary_asserts_pass_right_programs(sandbox):
    captured = "out = io.StringIO()\nwith contextlib.redirect_stdout(out):\n    f()\nassert out.getvalue() == 'hi\\n'"
    assert not await misjudged(
        sandbox,
        1,
        ("def sum(a, b): return a + b", "assert sum(10, 15) == 25"),
        ("def pow(a): return a * a", "assert math.isclose(abs(pow(3)), 9)"),
        ("def sorted(a): return 1", "def check(g):\n    assert g(max(1, 2)) == 1\ncheck(sorted)"),
        ("max = min = f = lambda *_: 0", "assert max(1, 2) == 0\nassert min(1, 2) == 0\nassert f() == 0"),
        ("def filter(n): return [n]", "from solution import filter\nassert max(filter(3)) == 3"),
        ("def select(n): return n", "assert select(1) == 1"),
        ("def sum(x): return 0\nf = lambda: [1, 2]", "assert sum(f()) == 3"),
        ("encode = decode = lambda s: s[::-1]", "for s in ['ab', 'c']:\n    assert decode(encode(s)) == s"),
        ("def f(x): x.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
        ("def f(x):\n    x.sort()\n    return x", "x = [2, 1]\nassert f(x) == sorted(x)"),
        ("def f(x):\n    x[0].append(1)\n    return x", "a = []\nx = [a, a]\nassert f(x) is x and x == [[1], [1]]"),
        ("def f(x):\n    x[:] = sorted({*x})\n    return len(x)", "x = [1, 1, 2]\nn = f(x)\nassert x[:n] == [1, 2]"),
        ("def f(x): return x.pop()", "x = [1, 2]\nassert f(x) not in x"),
        ("def f(n): raise ValueError(n)", EXPECTS_AN_ERROR),
        ("import json\nf = json.loads", "try:\n    f('')\nexcept json.JSONDecodeError:\n    pass\nelse:\n    assert 0"),
        ("def f(n): return 2", TALLIES),
        ("f = lambda g, x: sorted(x, key=g)", "assert f(lambda n: -n, [1, 2]) == f(str, [2, 10])[1:] + [1]"),
        ("calls = 0\ndef f():\n    global calls\n    calls += 1", "f()\nf()\nassert calls == 2"),
        ("def f(): print('hi')", captured),
        ("def f():\n    print('x' * 10**7)\n    return 1", "assert f() == 1"),
        ("def f(n: Optional[List[int]]): return 1", "assert f(None) == 1"),
        ("class Solution:\n    f = lambda _, s: reduce(gcd, Counter(s).values())", "assert Solution().f('aa') == 2"),
        ("import functools\nf = lambda g: functools.wraps(g)(lambda: 2)", "@f\ndef g(): ...\nassert g.__name__ == 'g'"),
        ("f = abs", "def check(f):\n    assert f(-1) == 1\ncheck(f)"),
        (STACK, ON_STACK),
        (VECTOR, "assert V(1) + V(2) == V(1) * 3 != V(4) and V(1) < V(2) and len({V(1), V(1)}) == 1"),
        (REVERSES, ON_NODES),
        ("f = lambda: ListNode(1)", ON_NODES.replace("f(ListNode(1, ListNode(2)))", "ListNode(2, f())")),
        ("f = lambda a: Box()", "class Box:\n    size = 1\nassert isinstance(f(Box()), Box)"),
    )


async def test_a_missing_import_is_a_plain_programs_mistake(sandbox):
    assert not await misjudged(
        sandbox, 0, ("f = lambda: math.pi", "assert f() > 3"), ("print(gcd(4, 6))", printing("", "2"))
    )


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
KEYS = SCALARS | st.binary(max_size=3) | st.fractions() | st.dates() | st.tuples(SCALARS) | st.frozensets(SCALARS)
VALUES = st.recursive(
    KEYS | st.sets(KEYS),
    lambda each: st.lists(each) | st.tuples(each, each) | st.dictionaries(KEYS, each),
    max_leaves=8,
)


@quickly
@given(VALUES)
def test_plain_values_survive_the_link(value):
    whole = [value, value]
    whole.append(whole)
    copy = Unpacker({}).unpack(json.loads(json.dumps(Packer(None).pack(whole))))
    assert copy[0] == copy[1] == value and type(copy[0]) is type(value)
    assert copy[2] is copy


@pytest.mark.parametrize("tag", ["builtins.eval", "os.system", "pickle", "builtins.type"])
def test_only_listed_constructors_are_called(tag):
    with pytest.raises(KeyError):
        Unpacker({}).unpack([tag, "1"])


# Calls


def apps(inputs, outputs):
    return json.dumps({"fn_name": "f", "inputs": inputs, "outputs": outputs})


def live(stdin, stdout, **more):
    return json.dumps([{"input": stdin, "output": stdout, "testtype": "functional", **more}])


async def test_call_tests_are_run_as_calls(sandbox):
    with_helper = "class Solution:\n    def go(self, n): return self.twice(n)\n    def twice(self, n): return 2 * n"
    assert not await misjudged(
        sandbox,
        1,
        ("def f(a, b): return a + b", apps([[1, 2], ["a", "b"]], [[3], ["ab"]])),
        ("class Solution:\n    def f(self, x: List[int]): return len(x)", apps([[[7, 8]]], [2])),
        ("def f(n): return [(n, n)]", apps([[1]], [[[[1, 1]]]])),
        ("def f(n): return [n]", apps([[1], [2]], [[1], [2]])),
        ("def f(d): return {k + 1: v for k, v in d.items()}", apps([[{"1": "a"}]], [[{"2": "a"}]])),
        ("def f(n):\n    print('debug')\n    return np.array([n / 3])", apps([[1]], [[[0.3333333333]]])),
        ("def f(n): return 10**n", '{"fn_name": "f", "inputs": [[5000]], "outputs": [1' + "0" * 5000 + "]}"),
        ("def f(a, s): return s * len(a)", apps(['[1, 2]\n"x"'], ['"xx"'])),
        ("def f(): return True\ndef g(): return False", live("", "true", metadata={"func_name": "f"})),
        (with_helper, live("2", "4")),
        ("def only(a, b): return None", live("1\n2", "null")),
    )
    assert not await misjudged(
        sandbox,
        0,
        (ANYTHING, apps([[1]], [[2]])),
        ("print(2)", apps([[1]], [[2]])),
        ("def f(n): exit(0)", live("1", "null")),
        ("def f(n): return str(n)", apps([[1]], [[1]])),
        ("def f(n): return n", apps([[1], [2]], [[1], [2, 2]])),
        ("def f(n): return [n] if n > 1 else n", apps([[1], [2]], [[1], [2]])),
        ("def f(n): return n", live("1", "[1]")),
        ("def f(n): return 10**18 + 1", apps([[1]], [[10**18]])),
        ("def a(n): return 1\ndef b(n): return 2", live("0", "2")),
    )


async def test_the_row_names_the_function_and_the_score_says_what_ran(program):
    program("bwrap")
    source = "class Solution:\n    def a(self, n): return 1\n    def b(self, n): return 2"
    async with scoring({"type": "code"}) as score:
        right = await score(f"So:\n{block(source)}", live("0", "2"), metadata='{"func_name": "b"}')
        wrong = await score(source, ["assert Solution().a(0) == 1", "assert Solution().a(0) == 2"])
        cut_off = await score(f"<think>{block(source)}", live("0", "2"))
    assert (right.reward, right.notes) == (1, {"code": {"read": source, "why": None}})
    assert wrong.notes["code"]["why"] == "test 2: AssertionError in `assert Solution().a(0) == 2`"
    assert (cut_off.reward, cut_off.notes) == (0, {"code": {"read": None, "why": "there is no program"}})


# Input and output


@pytest.mark.parametrize(
    ("output", "expected", "is_right"),
    [
        ("0.3333333333333333", "0.333333333", True),
        ("2.5 3", "2.500000 3.000000", True),
        ("Case #1: 1e-05", "Case #1: 0.0000100000", True),
        ("123456789.1234", "123456789.123456789", True),
        ("6.1e-17", "0.000000000", True),
        ("-0.0", "0.0", True),
        ("(0.3333333, 10000000000.5)", "(0.33333, 1.00000000005E10)", True),
        ("0.5001", "0.5000", False),
        ("2.0\n0.5", "2\n0.5", True),
        ("2.0", "2", False),
        ("2.0000001\n0.5", "2\n0.5", False),
        ("0.33", "0.333333333", False),
        ("0", "0.00000012", False),
        ("12345.68", "12345.67", False),
        ("1000000001", "1000000000", False),
        ("1000000001.0", "1000000000.000000", False),
        ("007 0.5", "7 0.5", False),
        ("nan", "0.5", False),
        ("1e+999", "0.5", False),
        ("0.5 0.5", "0.5", False),
        ("0.5\n0.5", "0.5", False),
        ("*\n**", " *\n**", False),
    ],
)
def test_decimals_have_a_tolerance_and_integers_have_none(output, expected, is_right):
    assert (first_difference(output, expected, "." in expected) is None) == is_right


@quickly
@given(st.floats(-1e12, 1e12), st.integers(6, 14), st.integers())
def test_a_number_matches_itself_rounded_and_no_other(number, places, whole):
    if abs(number) > 1e-4:
        assert first_difference(repr(number), f"{number:.{places}f}", True) is None
    assert first_difference(repr(number * 1.001 + math.copysign(1e-4, number)), f"{number:.{places}f}", True)
    assert first_difference(str(whole + 1), str(whole), True)
    assert not same_result(whole + 1, whole)


JSON = st.recursive(
    SCALARS | st.sampled_from(["functional", "f", "[1]"]),
    lambda each: (
        st.lists(each, max_size=2)
        | st.fixed_dictionaries({"input": each, "output": each}, optional={"testtype": each, "metadata": each})
        | st.fixed_dictionaries({"inputs": each, "outputs": each}, optional={"fn_name": each})
    ),
    max_leaves=8,
)


@quickly
@given(JSON)
def test_any_answer_is_read_or_refused(answer):
    with contextlib.suppress(ValueError):
        assert cases_in(answer)


DEEP = """
import functools, resource, sys, threading
resource.setrlimit(resource.RLIMIT_STACK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
sys.setrecursionlimit(10**6)
depth = functools.cache(lambda n: n and 1 + depth(n - 1))
main = lambda: print(depth(int(input())))
"""


async def test_contest_programs_pass(sandbox):
    sources = [
        "print(open('/dev/stdin').read())",
        "import pathlib\nopen('/dev/stdout', 'wb').write(pathlib.Path('/dev/stdin').read_bytes())",
        "import os\nos.write(1, os.read(0, os.fstat(0).st_size))",
        "import os\nif not os.path.exists(os.path.dirname(__file__) + 'input.txt'):\n    print(input())",
        f"{DEEP}main()",
        f"{DEEP}threading.stack_size(2**30)\nthreading.Thread(target=main).start()",
        "import sys\nprint('debug' * 10**6, file=sys.stderr)\nif __name__ == '__main__':\n    print(input())",
    ]
    assert not await misjudged(
        sandbox,
        1,
        *((source, printing("50000\n", "50000\n")) for source in sources),
        ("print(input())\nprint(int(input()) + 1)", {"inputs": [["a", "1"]], "outputs": [["a", "2"]]}),
    )


async def test_partial_credit_is_the_share_of_tests_passed(program):
    program("bwrap")
    asserts = ["assert f(1) == 2", "assert f(2) == 4"]
    pairs = {"inputs": ["1\n", "2\n"], "outputs": ["2", "4 \r\n"]}
    cases = [
        ("f = lambda n: 2 * n\nif __name__ == '__main__': input()", "\n".join(asserts), 1),
        ("f = lambda n: n + 1", json.dumps(asserts), 0.5),
        ("import os; os._exit(0)", asserts, 0),
        ("I cannot.", asserts, 0),
        ("print(2 * int(open(0).read())); raise SystemExit", pairs, 1),
        ("print(2); exit()", pairs, 0.5),
        ("print(2)\nwhile True: pass", printing("", "2"), 0),
    ]
    rewards = [{"type": "code", "timeoutSeconds": 0.5, "args": {"partialCredit": True}}]
    async with scoring(*rewards, {"type": "code", "timeoutSeconds": 0.5, "name": "all"}) as score:
        for completion, tests, share in cases:
            assert (await score(completion, tests)).parts == {"code": share, "all": share == 1}, completion
        with pytest.raises(GroupFailed, match="a test is Python with asserts"):
            await score("pass", 42)


# Finding the program

F = "def f(n):\n    return 2 * n"
READS = "print(2 * int(input()))"


@pytest.mark.parametrize(
    ("completion", "checks", "source"),
    [
        (block("f = 0", "py") + "Better:\n" + block("f = lambda n: n") + block("4", ""), "f", "f = lambda n: n"),
        ("1. Write:\n   ```python\n   def f(n):\n       return 2 * n\n   ```", "f", F),
        (f"Call ```f```\nlike so: ```python\n{F}``` and done", "f", F),
        (f"```python\r\n{F}", "f", F),
        (block(F) + "Use:\n" + block("x = f(3)\nprint(x)"), "f", F),
        (block("f = lambda: '```'"), "f", "f = lambda: '```'"),
        (block("import os\nimport math") + block("f = lambda: math.pi"), "f", "import math\nf = lambda: math.pi"),
        (block("from math import *") + block("f = lambda: pi"), "f", "from math import *\nf = lambda: pi"),
        (block(f"{F}\nprint(f(1))") + block("g = lambda: 1"), "f g", f"{F}\ng = lambda: 1"),
        (block("def f(n): return 0") + block(F), "f", F),
        (block(READS) + block("# For 2:\nprint(4)"), "", READS),
        (block(READS, "") + block("2", "") + block("4", ""), "", READS),
        (block(READS) + block(f"sys.stdin = io.StringIO('2')\n{READS}"), "", READS),
        (block("print(input())") + block(READS), "", READS),
        (block(READS) + "```python\nn = int(input(", "", "n = int(input("),
        (block("import sys") + block("print(sys.stdin.read())"), "", "import sys\nprint(sys.stdin.read())"),
        (block(f"def main():\n    {READS}") + block("main()"), "", f"def main():\n    {READS}\nmain()"),
    ],
)
def test_the_program_is_found(completion, checks, source):
    assert source_in(completion, checks).strip() == source


@quickly
@given(
    st.lists(st.sampled_from(["```", "```python", "\n", " ", "'", "\0", F, READS, "import f", "x = f"]), max_size=20)
)
def test_any_completion_has_a_program_and_a_last_whole_one_wins(pieces):
    text = "".join(pieces)
    source_in(text, "")
    if "```" not in text:
        assert source_in(f"{text}\n{block(F)}", "f").strip() == F


@pytest.mark.parametrize("piece", ["a", "`", " ", "```a", "\n```python\nx = y\n```", "\nx", "(", "\n def"])
def test_finding_the_program_takes_linear_time(piece):
    start = time.process_time()
    for opening in ("```", block("pass") + "```python\n"):
        source_in(opening + piece * (200_000 // len(piece)), "")
    assert time.process_time() - start < 2
