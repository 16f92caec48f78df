"""A grammar of Python's number expressions. Each depends on something that changes from call to call."""

from generator.draft import FIRST_SCHEDULED_CALL
from generator.program import Place

MILD_FLOATS = ("0.1", "0.25", "0.3", "0.5", "0.75", "0.9", "1.0", "1.25", "1.5")
FLOATS = (*MILD_FLOATS, "2.0", "2.5", "3.0", "7.3", "-0.5", "-1.0", "-2.5")
ODD_FLOATS = ("math.nan", "math.inf", "-math.inf", "0.0", "-0.0", "1e-9", "1e-46", "1e5", "1e39", "1e300", "900.0")
SMALL_INTEGERS = ("2", "3", "4", "5", "6", "7", "9", "12", "15", "25")
ODD_INTEGERS = ("0", "1", "-1", "-3", "-8", "300", "2**24 + 1", "2**31", "2**53 + 1", "2**64")
OTHER_TYPES = ("1", "True", "np.float64(0.5)", "torch.tensor(0.5)", "fractions.Fraction(1, 3)", "(0.5 + 1j)")
NUMPY_FLOATS, NUMPY_INTEGERS = ("np.float64", "np.float64", "np.float32"), ("np.int64", "np.int32")

# In a form, {i}, {f}, {n} and {b} are a changing integer, float, number of any type, and truth value. {s} is a small
# integer, which is safe as an exponent. A capital letter is of the same type, and most often a constant.
INTEGER_FORMS = (
    *(f"({{i}} {operator} {{I}})" for operator in ("+", "-", "*", "//", "%", "&", "|", "^")),
    *("({I} - {i})", "({I} // {i})", "({I} % {i})", "(-{i})", "(~{i})", "({i} >> 1)", "(1 << {s})"),
    *("({i} ** 2)", "(({I}) ** {s})", "((-2) ** {s})", "pow({i}, 2, 7)", "abs({i})", "divmod({i}, {I})[1]"),
    *("min({i}, {I})", "max({I}, {i})", "round({i}, -1)", "round({n})", "int({n})", "int({b})", "({b} + {B})"),
    *("math.floor({n})", "math.ceil({n})", "math.trunc({f})", "math.gcd({i}, {I})", "math.isqrt({s})"),
    *("({i} if {b} else {I})", "({i} or {I})", "sum([{i}, {I}])", "({i}).bit_length()"),
)
FLOAT_FORMS = (
    *(f"({{f}} {operator} {{N}})" for operator in ("+", "-", "*", "/", "//", "%")),
    *("({n} / {N})", "({N} / {n})", "({F} - {n})", "({F} * {n})", "({F} % {n})", "(-{f})", "abs({f})", "float({n})"),
    *("({f} ** 2)", "({n} ** 0.5)", "({n} ** -1)", "(({F}) ** {s})", "(2.0 ** {f})", "math.pow({n}, {N})"),
    *("round({f}, 1)", "round({f}, -1)", "min({f}, {F})", "max({F}, {f})", "divmod({f}, {N})[0]"),
    *(f"math.{name}({{n}})" for name in ("exp", "log", "log2", "log1p", "sqrt", "cos", "sin", "tanh", "acos", "fabs")),
    *("math.copysign({F}, {n})", "math.fmod({n}, {N})", "math.atan2({n}, {N})", "math.hypot({n}, {N})"),
    *("({f} if {b} else {F})", "sum([{f}, {F}, {N}])", "({f} - {same})", "({f} / {same})", "({f} * 0)"),
)
MIXED_FORMS = (
    *("min({n}, {N})", "max({N}, {n})", "max({I}, {f})", "min({I}, {f})", "({n} or {N})", "({n} and {N})"),
    *("({b} * {N})", "({i} if {b} else {F})", "sorted([{n}, {N}])[0]", "({n} ** ({s} - 4))", "(+{n})"),
    *("np.sqrt({f})", "np.clip({n}, 0, 1)", "np.mean([{f}, {F}])", "np.maximum({n}, {N})", "np.float32({f})"),
)
TRUTH_FORMS = (
    *(f"({{n}} {operator} {{N}})" for operator in ("<", "<=", ">", ">=", "==", "!=")),
    *("({f} == {same})", "({f} != {same})", "({f} >= {same})", "({n} % {I} == 0)", "({f} % 1 == 0)"),
    *("({f} == math.inf)", "(abs({f}) < math.inf)", "(0 <= {n} < {N})", "({n} in (1, 2.5, 3))"),
    *("math.isnan({f})", "math.isinf({f})", "math.isfinite({f})", "math.isclose({f}, {F})", "float({n}).is_integer()"),
    *("bool({n})", "(not {n})", "({b} and {B})", "({b} or {B})", "({b} ^ {B})"),
    *("isinstance({n}, float)", "isinstance({n}, int)", "(type({n}) is float)"),
)
MILD_FORMS = (
    *("{m}", "{m}", "{m}", "(1 - {m} / 2)", "({m} ** 2)", "min(1, {s} / 5)", "(0.9 ** {s})", "(1 / ({s} + 1))"),
    *("math.exp(-{s} / 10)", "(0.5 + math.cos({s}) / 2)", "({m} if {b} else 0.5)", "max(1, {m})"),
)
SIZES = ("len(x)", "x.shape[0]", "x.size(0)", "y.numel()")
FLOATS_OF_TENSORS = ("loss.item()", "loss.item()", "loss.item()", "x.sum().item()", "x.max().item()", "float(y[0, 0])")
INTEGERS_OF_TENSORS = (
    *("(x > 0).sum().item()", "y.argmax().item()", "int((y > 1).sum())", "y.argmax(1).tolist()[0]"),
    *("len(x[x[:, 0] > 0.5])", "y[y > 1.5].numel()", "(x > 2).nonzero().shape[0]"),
)
TRUTHS_OF_TENSORS = ("(loss > 1).item()", "x.isnan().any().item()", "bool(loss.isfinite())", "bool(y.mean() > 0)")


class Expressions:
    """For one piece. It writes the variables that its expressions read, and the code that changes them."""

    def __init__(self, draft, from_tensors=0.12):
        """`from_tensors` is the probability that the piece reads numbers from tensors, which may break the graph."""
        self._draft = draft
        self._reads_tensors = draft.chance(from_tensors)
        self._variables = {}  # By letter. Each is used several times, since each may cost a trace.

    def integer(self, depth=1):
        return self._expand(INTEGER_FORMS, depth) if depth else self._leaf("i")

    def real(self, depth=1):
        return self._expand(FLOAT_FORMS, depth) if depth else self._leaf("f")

    def truth(self, depth=1):
        return self._expand(TRUTH_FORMS, depth) if depth else self._leaf("b")

    def number(self, depth=1):
        if depth and self._draft.chance(0.2):
            return self._expand(MIXED_FORMS, depth)
        return self._draft.pick(self.real, self.real, self.integer)(depth)

    def anything(self):
        return self._draft.pick(self.number, self.number, self.truth)(self._draft.pick(1, 1, 2))

    def small(self):
        return self._leaf("s")

    def mild(self):
        """Between 0 and about 2, so training goes on with it as a weight or a rate."""
        return self._expand(MILD_FORMS, 1)

    def _expand(self, forms, depth):
        return self._draft.pick(*forms).format_map(_Operands(lambda letter: self._operand(letter, depth - 1)))

    def _operand(self, letter, depth):
        if letter.isupper() and letter != "B" and self._draft.chance(0.8):
            return self._constant(letter)
        makers = {"i": self.integer, "f": self.real, "n": self.number, "b": self.truth}
        letter = letter.lower()
        return makers[letter](depth) if letter in makers else self._leaf(letter)

    def _constant(self, letter):
        pick = self._draft.pick
        if letter == "I" or (letter == "N" and self._draft.chance(0.4)):
            return pick("1", "2", "3", "4", "10", "-1", "-3")
        return pick(*ODD_FLOATS) if self._draft.chance(0.1) else pick(*FLOATS)

    def _leaf(self, letter):
        draft = self._draft
        of_tensors = {"f": FLOATS_OF_TENSORS, "i": INTEGERS_OF_TENSORS, "b": TRUTHS_OF_TENSORS}
        if self._reads_tensors and letter in of_tensors and draft.chance(0.8):
            return draft.pick(*of_tensors[letter])
        if letter not in self._variables:
            self._variables[letter] = self._new_variable(letter)
        return self._variables[letter]

    def _new_variable(self, letter):
        draft = self._draft
        if letter in "is" and draft.chance(0.2):
            draft.add(Place.ROWS, changing_rows(draft))
            return draft.pick(*SIZES)
        if letter in "is" and draft.chance(0.3):
            return changing(draft, "count", draft.pick("call", "call + 2"), "0")
        values = self._values(letter)
        stem = {"f": "value", "m": "rate", "b": "flag"}.get(letter, "count")
        return changing(draft, stem, f"[{', '.join(values)}][call % {len(values)}]", values[0])

    def _values(self, letter):
        draft = self._draft
        if letter == "b":
            return [draft.pick("True", "False") for _ in range(5)]
        usual = {"f": FLOATS, "m": MILD_FLOATS}.get(letter, SMALL_INTEGERS)
        odd = {"f": ODD_FLOATS, "i": ODD_INTEGERS}.get(letter, usual)
        values = draft.random.sample(usual, FIRST_SCHEDULED_CALL)
        if letter != "s" and draft.chance(0.08):
            scalar = draft.pick(*(NUMPY_INTEGERS if letter == "i" else NUMPY_FLOATS))
            return [f"{scalar}({value})" for value in values]
        values += [draft.pick(*draft.pick(usual, odd)) for _ in range(4)]
        if letter in "fm" and draft.chance(0.12):
            values[-1] = draft.pick(*OTHER_TYPES)
        return values


class _Operands:
    """Gives `format_map` a new operand for each field, and the one before for {same}."""

    def __init__(self, make):
        self._make, self._latest = make, None

    def __getitem__(self, letter):
        if letter != "same":
            self._latest = self._make(letter)
        return self._latest


def changing(draft, stem, value, first):
    """Something that the loop sets to `value` before each call. Returns how the step reads it."""
    name = draft.name(stem)
    home = draft.pick("argument", "argument", "argument", "variable", "attribute", "item", "model")
    if home == "argument":
        draft.add(Place.ARGUMENTS, name)
    elif home == "attribute":
        draft.add(Place.SETUP, f"{name} = types.SimpleNamespace(now={first})")
        name += ".now"
    elif home == "item":
        draft.add(Place.SETUP, f"{name} = dict(now={first})")
        name += '["now"]'
    elif home == "model":
        name = f"model.head.{name}" if draft.chance(0.2) else f"model.{name}"
    draft.add(Place.BEFORE_CALL, f"{name} = {value}")
    return name


def changing_rows(draft):
    sizes = draft.random.sample(range(2, 28), 7)
    if draft.chance(0.2):
        sizes[-1] = 1
    return f"rows = {sizes}[call % {len(sizes)}]"
