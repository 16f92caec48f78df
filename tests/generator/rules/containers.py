"""Python's containers, changed and read inside the step and between calls, under one name or two."""

from generator.draft import rule
from generator.expressions import Expressions, changing
from generator.program import Place

# {c} is the container, {v} a value and {k} one of the keys "a", "b" and "c". No read fails after any of the changes.
_SEQUENCE = ("{c}.append({v})", "{c}.append({v})", "{c}.extend([{v}, 1])", "{c}[0] = {v}", "{c}.reverse()")
_SEQUENCE += ("{c}.insert(0, {c}.pop())", "{c}[-1] += 1")
_SEQUENCE_READS = ("{c}[0]", "{c}[-1]", "len({c})", "sum({c})")
_MAPPING = ("{c}[{k}] = {v}", "{c}[{k}] = {c}.get({k}, 0) + 1", "{c}.setdefault({k}, {v})", "{c}.update(d={v})")
_MAPPING += ("{c}[{k}] = {c}.pop({k}, 0)", "{c}.pop('d', None)")
_MAPPING_READS = ("{c}.get({k}, 0)", "len({c})", "next(iter({c}.values()))", "('d' in {c})", "sum({c}.values())")
KINDS = {
    "[1, 2, 3]": ((*_SEQUENCE, "{c}.__iadd__([{v}])", "{c}[1:2] = [{v}]", "{c}.sort()"), _SEQUENCE_READS),
    "collections.deque([1, 2, 3])": ((*_SEQUENCE, "{c}.rotate(1)", "{c}.appendleft({v})"), _SEQUENCE_READS),
    "collections.deque([1, 2], maxlen=3)": ((*_SEQUENCE, "{c}.rotate(-1)", "{c}.appendleft({v})"), _SEQUENCE_READS),
    "dict(a=1, b=2, c=3)": (_MAPPING, _MAPPING_READS),
    "collections.OrderedDict(a=1, b=2, c=3)": (
        (*_MAPPING, "{c}.move_to_end({k})", "{c}.move_to_end({k}, last=False)", "{c}.update([{c}.popitem(False)])"),
        _MAPPING_READS,
    ),
    "collections.defaultdict(int, a=1)": ((*_MAPPING, "{c}[{k}] += {v}", "{c}[{k}]"), _MAPPING_READS),
    "collections.Counter(a=1)": (("{c}[{k}] += 1", "{c}.update([{k}])", "{c}.subtract([{k}])"), _MAPPING_READS),
    "set('a')": (("{c}.add({k})", "{c}.discard({k})", "{c}.symmetric_difference_update([{k}])"), ("({k} in {c})",)),
    "types.SimpleNamespace(a=1)": (
        ("{c}.a = {v}", "{c}.a += 1", "setattr({c}, {k}, {v})", "vars({c})[{k}] = {v}"),
        ("{c}.a", "getattr({c}, {k}, 0)", "hasattr({c}, 'b')"),
    ),
    "np.ones(3)": (("{c}[0] += 1", "{c}[1:] *= 0.5", "{c}.fill(2)"), ("{c}[0]", "float({c}.sum())")),
    "torch.ones(3)": (("{c}[0] += 1", "{c}.mul_(0.5)", "{c}[1:].add_({c}[0])"), ("{c}[0]", "{c}.sum()")),
}


class Container:
    """A new variable of the program. It writes statements that change it, and expressions that read it."""

    def __init__(self, draft):
        self._draft = draft
        first = draft.pick(*KINDS)
        self._changes, self._reads = KINDS[first]
        self.names = [draft.name("store")]
        draft.add(Place.SETUP, f"{self.names[0]} = {first}")
        self._first = first
        self._key = "'b'"
        if "{k}" in self._changes[0] + self._reads[0] and draft.chance(0.4):
            self._key = changing(draft, "key", "'abc'[call % 3]", "'a'")

    def add_alias(self):
        draft, name = self._draft, self._draft.name("alias")
        setup, alias = draft.pick(
            (f"{name} = {{}}", name),
            (f"{name} = [{{}}]", f"{name}[0]"),
            (f"{name} = types.SimpleNamespace(held={{}})", f"{name}.held"),
            (f"model.head.{name} = {{}}", f"model.head.{name}"),
        )
        draft.add(Place.SETUP, setup.format(self.names[0]))
        self.names.append(alias)

    def renewal(self):
        """A statement after which its first name is for another container."""
        return f"{self.names[0]} = {self._first}"

    def change(self, value="2", key=None):
        return self._draft.pick(*self._changes).format(c=self._draft.pick(*self.names), v=value, k=key or self._key)

    def read(self, key=None):
        return self._draft.pick(*self._reads).format(c=self._draft.pick(*self.names), k=key or self._key)


def _value(draft, numbers):
    value = draft.pick("number", "constant", "constant", "tensor", "item")
    if value == "number":
        return numbers.number(0)
    return {"tensor": "loss.detach()", "item": "loss.item()"}.get(value, str(draft.random.randrange(9)))


@rule(3)
def changed_in_the_step(draft):
    store, numbers, place = Container(draft), Expressions(draft, from_tensors=0), draft.place_in_step()
    if draft.chance(0.5):
        store.add_alias()
    for _ in range(draft.random.randint(1, 3)):
        draft.add(place, store.change(_value(draft, numbers)))
    if draft.chance(0.3):
        draft.add(place, draft.keep(store.read()))
    if draft.chance(0.2):
        draft.between_calls(store.renewal())


@rule(1.5)
def changed_between_calls(draft):
    store = Container(draft)
    if draft.chance(0.5):
        store.add_alias()
    draft.add(Place.LOSS, f"loss = loss * (1 + {store.read()} / 16)")
    draft.between_calls(draft.pick(store.change("5", "'a'"), store.change("5", "'b'"), store.renewal()))


@rule(1.5)
def logs(draft):
    """Lists that only grow, some of which are one and the same."""
    kind = draft.pick("[]", "[]", "collections.deque(maxlen=5)")
    draft.add(Place.SETUP, f"first$ = {kind}", f"second$ = {draft.pick('first$', kind)}")
    for number in range(draft.random.randint(2, 4)):
        entry = draft.pick(str(number), f"({number}, loss.detach())", f"dict(at={number})")
        draft.add(draft.pick(Place.LOSS, Place.AFTER_UPDATE), f"{draft.pick('first$', 'second$')}.append({entry})")
    if draft.chance(0.5):
        draft.between_calls(draft.pick("second$ = first$", f"second$ = {kind}", "first$.clear()"))


@rule()
def returned_objects(draft):
    """What the step returns may be something that the caller has, or share its memory."""
    draft.add(Place.SETUP, "held$ = dict(tensor=torch.ones(3), items=[1])")
    draft.add(Place.LOSS, "made$ = out.detach() * 2")
    choices = ("x", "y[0]", "x.detach()", "made$", "made$", "made$.view(-1)", "made$.t()", "x.contiguous()", "y + 0")
    choices += ("held$", "held$['tensor']", "held$['items']", "x.to(dtype)", "made$.clone()", "[made$, (made$, x)]")
    for _ in range(3):
        draft.add(Place.LOSS, draft.keep(draft.pick(*choices)))


@rule()
def kept_results(draft):
    """Later calls must leave them as they are."""
    draft.add(Place.SETUP, "earlier$ = collections.deque(maxlen=3)")
    draft.add(Place.LOSS, draft.keep(draft.pick("out.detach()", "out.argmax(1)", "out.detach()[0]")))
    draft.add(Place.AFTER_CALL, f"earlier$.append({draft.pick('result', draft.parameter() + '.grad')})")


@rule()
def carried_state(draft):
    draft.add(Place.SETUP, f"carry$ = types.SimpleNamespace(mean={draft.pick('torch.zeros(3)', '0.0')})")
    stored = draft.pick("out.detach().mean(0)", "carry$.mean / 2 + out.detach()[0]", "y[0]")
    draft.add(Place.LOSS, "loss = loss + (out - carry$.mean).square().mean() / 4", f"carry$.mean = {stored}")
