"""Layer tables, as people type and save them."""

import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.core.errors import OpweaveError
from opweave.formats.layer_table import is_layer_table, read_layer_table
from opweave.formats.text import decode_text

HEAD = "name,forward_ms,backward_ms\n"
CLEAN = "name,forward_ms,backward_ms,output_bytes\ná,1.5,3,4194304\nb,1234.5,4,0\n"


def times_ms(text):
    assert is_layer_table(text)
    return [round(op.seconds * 1e3, 9) for op in read_layer_table(text).ops]


def test_each_row_gives_three_operators():
    graph = read_layer_table(
        "name,forward_ms,input_grad_ms,weight_grad_ms,parameter_bytes,output_bytes,saved_bytes,saved_for_weight_bytes\n"
        "a,1,2,3,100,10,7,5\nb,4,5,6,,20,0,\n"
    )
    assert [(op.name, op.seconds, op.inputs, op.output_bytes) for op in graph.ops] == [
        ("a/forward", 0.001, [], 10),
        ("a/input_grad", 0.002, ["a/forward", "b/input_grad"], 0),
        ("a/weight_grad", 0.003, ["a/forward", "b/input_grad"], 0),
        ("b/forward", 0.004, ["a/forward"], 20),
        ("b/input_grad", 0.005, ["b/forward"], 10),
        ("b/weight_grad", 0.006, ["b/forward"], 0),
    ]
    assert all(op.name == f"{op.layer}/{op.phase}" and op.colocate == op.layer for op in graph.ops)
    first = graph.ops[0]
    assert (first.parameter_bytes, first.saved_bytes, first.saved_for_weight_bytes) == (100, 7, 5)
    assert first.memory_bytes == 107
    assert (graph.source.kind, graph.source.counts, graph.source.notes) == ("layer table", {"layers": 2}, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings(encoding):
    assert decode_text(CLEAN.encode(encoding)) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["鑫燚", "犇骉", "𠮷野", "conv слой", "→²😀", "é°ß"])
@pytest.mark.parametrize("rows", [1, 8])
def test_names_that_look_like_no_language_keep_their_characters(rows, name, encoding):
    text = HEAD + "".join(f"{name}{row},1,2\n" for row in range(rows))
    assert decode_text(text.encode(encoding)) == text


def test_a_comment_about_an_encoding_decides_nothing():
    text = f"# encoding: cp1252\n{CLEAN}"
    assert decode_text(text.encode()) == text


def test_a_long_windows_table_with_an_accent_in_every_row_is_text():
    text = "name;forward (µs);backward (µs)\r\n" + "".join(f"ñandú{row};1,5;2\r\n" for row in range(300))
    assert decode_text(text.encode("cp1252")) == text


@pytest.mark.parametrize("data", [bytes(64), bytes(range(256)), b"\n\x05input\x12\x05Const"])
def test_binary_data_is_not_text(data):
    assert decode_text(data) is None


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r"),
        "Name;Forward (ms);BACKWARD-MS;Output bytes\r\ná;1,5;3;4.194.304\r\nb;1.234,5;4;\r\n",
        "sep=;\n\"My model\n\n;name;forward_ms;backward_ms;output_bytes;\n;á;1.5;3;4 MiB;\n;;;;;\n;b;1'234.5;4;-;\n",
        "# name, forward_ms\nname\tforward_ms\tbackward_ms\toutput (MiB)\ná\t1,500\t3\t4\nb\t1\u00a0234,5\t4\t0",
        'name,"Forward\n[µs]",backward_s,output_bytes\ná,1.5E+03,3 ms,"4,194,304"\nb,"1,234,500",.004,0\n',
        "| name | forward_ms | backward_ms | output_bytes |\n|---|--:|--|--|\n| á |1.5|3|4194304|\n| b |1234.5|4|0|\n",
        "```csv\n\x1b[1;32m" + CLEAN.replace("\n", "\x1b[0m\n,ms,ms,B\n", 1) + "```\n",
        CLEAN + "# a remark\nTotal,1236,7,\n\nMeasured in May\n",
    ],
)
def test_saved_forms_read_like_the_clean_one(text):
    assert is_layer_table(text)
    assert read_layer_table(text).ops == read_layer_table(CLEAN).ops


@pytest.mark.parametrize(
    ("text", "forward_ms"),
    [
        (HEAD + "a,1.234,2", 1.234),
        (HEAD + 'a,"1,234",2.5', 1234),
        (HEAD + 'a,"1,234","2,5"', 1.234),
        ("name;forward_ms;backward_ms\na;1.234;2,5", 1234),
        ("name;forward_ms;backward_ms\na;1,234;0,500", 1.234),
    ],
)
def test_other_numbers_settle_an_ambiguous_one(text, forward_ms):
    assert times_ms(text)[0] == forward_ms


def test_bytes_are_whole_so_their_mark_separates_thousands():
    assert read_layer_table("name;forward_ms;backward_ms;output_bytes\na;1;2;4.096").ops[0].output_bytes == 4096


def test_backward_completes_a_split():
    head = "name,forward_ms,backward_ms,input_grad_ms,weight_grad_ms\n"
    assert times_ms(head + "a,1,5,2,3\nb,1,5,,1\nc,1,5,,\n") == [1, 2, 3, 1, 4, 1, 1, 2.5, 2.5]


def test_what_is_ignored_or_doubtful_is_noted():
    graph = read_layer_table("name,forward_ms,backward_ms,forward_flops\na,1,2,x\nb,1,2,y\nTotal,9,9,z\n")
    assert graph.source.counts == {"layers": 3}
    assert ["forward_flops" in graph.source.notes[0], "Total" in graph.source.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;forward_ms;backward_ms\na;1,234;2", "line 2.*'1,234' is ambiguous"),
        ("name;forward_ms;backward_ms\na;1.234;2,5\nb;1;2.5", "line 2.*'1.234' is ambiguous"),
        ("name,foward_ms,backward_ms\na,1,2", "'foward_ms'; did you mean forward_ms"),
        ("name,forward_mss,backward_ms\na,1,2", "did you mean forward_ms"),
        ("name,frwd_ms,back_ms\na,1,2", "did you mean forward_ms"),
        ("stage,forward_ms,backward_ms\na,1,2", "did you mean name for 'stage'"),
        ("name,forward_ms,backward_ms,paramter_bytes\na,1,2,3", "did you mean parameter_bytes"),
        ("name,forward_ms\na,1", "no column backward_ms"),
        ("name,forward_ms,input_grad_ms\na,1,2", "no column weight_grad_ms"),
        ("name,forward,backward\na,1,2", "has no unit"),
        ("name,forward_ms,Forward (s),backward_ms\na,1,1,2", "columns 2 and 3 are both forward_ms"),
        ("name,forward_ms,backward_ms,input_grad_ms,weight_grad_ms\na,1,5,1,1", "backward_ms 5.* add up to 2"),
        ("name,forward_ms,backward_ms,output_bytes\na,1,2,3\nb,1,2", "line 3.*cut short"),
        (HEAD, "no layers"),
        (HEAD + "a,1,2\n\na,1,2", "line 4.*duplicate.*'a'.*line 2"),
        (HEAD + "a,-1,2", "line 2.*negative"),
        (HEAD + "a,NaN,2", "line 2.*'NaN' is not a number"),
        (HEAD + "a,1e999,2", "too large"),
        (HEAD + "a,1 MB,2", "unknown unit"),
        (HEAD + "a,,2", "line 2.*no forward_ms"),
        (HEAD + "a,1,2\nb\n", "line 3.*no forward_ms"),
        (HEAD + ",1,2", "line 2 has no name"),
        (HEAD + "a,1,5,2", "line 2 has 4 cells"),
        (HEAD + 'a,1,2\n"b,1,2\nc,1,2', "line 3.*never closed"),
    ],
)
def test_messages_name_the_place_and_the_cause(text, message):
    assert is_layer_table(text)
    with pytest.raises(OpweaveError, match=message):
        read_layer_table(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"columns": [\n"name", "forward_ms", "backward_ms"\n]}',
        '[[device]]\nname = "gpu"\nforward_ms = [1, 2]\n',
        'node {\n name: "forward_ms", op: "Const"\n}',
        "name,age\nAda,36\n",
    ],
)
def test_other_text_is_not_a_table(text):
    assert not is_layer_table(text)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 80), st.binary(max_size=2) | st.sampled_from([*b'" , ; . - e9'.split(), b"\n"])))
)
def test_damage_gives_a_graph_or_a_message(edits):
    data = bytearray(CLEAN.encode())
    for position, replacement in edits[:4]:
        data[position : position + 1] = replacement
    with contextlib.suppress(OpweaveError):
        assert all(0 <= op.seconds < math.inf for op in read_layer_table(decode_text(bytes(data)) or "").ops)


def test_ordinary_headings_are_read_and_misspelt_ones_are_named_together():
    usual = read_layer_table("name,forward_ms,backward_ms,parameter_bytes,output_bytes\na,1,2,3000000,4000000")
    for headings in (
        "Layer,Forward (ms),Backward (ms),Params (MB),Activations (MB)",
        "Module,Fwd ms,Bwd ms,Weights MB,Outputs MB",
    ):
        assert read_layer_table(f"{headings}\na,1,2,3,4").ops == usual.ops
    numbered = "Layer,name,forward_ms,backward_ms,parameter_bytes,output_bytes,Activations (MB)\n0,a,1,2,3MB,4MB,9"
    assert read_layer_table(numbered).ops == usual.ops
    with pytest.raises(OpweaveError, match=r"parameter_bytes.*output_bytes"):
        read_layer_table("name,forward_ms,backward_ms,paramter_bytes,ouput_bytes\na,1,2,3,4")
