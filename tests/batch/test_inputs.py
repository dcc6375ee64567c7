"""Files as people save them give the clean file's result, or a message that names the cause."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxserve import SamplingParams
from jaxserve.batch.reading import records, text
from jaxserve.protocol import ConfigError
from tests.batch.jobs import Seeded, answer, read, row_seed, run, write

pytestmark = pytest.mark.usefixtures("here")

ROWS = [
    {"id": "1", "prompt": "Grüße, 世界", "zip": "007"},
    {"id": "2", "prompt": 'two; "lines"\nhere', "zip": "1.50"},
    {"id": "3", "prompt": "=1+1", "zip": " x "},
]
CLEAN = [(row["id"], answer(row_seed(row["id"]), row["prompt"]), None, row["zip"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,zip\n1,"Grüße, 世界",007\n2,"two; ""lines""\nhere",1.50\n3,=1+1, x \n'
SEMICOLONS = 'id;prompt;zip\n1;Grüße, 世界;007\n2;"two; ""lines""\nhere";1.50\n3;=1+1; x \n'


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("in.csv", data)
        archive.writestr("__MACOSX/._in.csv", "")
    return buffer.getvalue()


def parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


SAME = {
    "in.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "crlf-and-blanks.jsonl": ("\r\n" + JSONL.replace("\n", "\r\n \r\n")).encode(),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "no-last-break.jsonl": JSONL.rstrip().encode(),
    "capitals.jsonl": JSONL.replace('"prompt"', '"Prompt"').replace('"id"', '"ID"').encode(),
    "numbers.jsonl": JSONL.replace('"1"', "1").replace('"2"', "2.0").encode(),
    "array.json": json.dumps(ROWS).encode(),
    "pretty-array.jsonl": json.dumps(ROWS, indent=2).encode("utf-16"),
    "from-jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "no-ending": JSONL.encode(),
    "in.jsonl.gz": gzip.compress(JSONL[:30].encode()) + gzip.compress(JSONL[30:].encode()),
    "secretly-gzip.jsonl": gzip.compress(JSONL.encode()),
    "in.jsonl.bz2": bz2.compress(JSONL.encode()),
    "in.jsonl.xz": lzma.compress(JSONL.encode()),
    "in.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "in.csv": CSV.encode(),
    "in.csv.zip": zipped(CSV),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.tsv": SEMICOLONS.replace(";", "\t").replace("two\t", "two;").encode("utf-16"),
    "semicolons.csv": SEMICOLONS.encode(),
    "hint.csv": ("sep=;\n" + SEMICOLONS).encode(),
    "title.csv": ("Prompts, as of May,\nPrompt\n,,\n" + CSV.replace("prompt", " Prompt ")).encode(),
    "empty-rows-and-cells.csv": CSV.replace("zip\n", "zip,,\n,,,,\n").replace("007", "007,,").encode() + b"\n\n",
    "joined.csv": CSV.replace("007\n", "007\n\ufeffid,prompt,zip\n").encode(),
    "in.parquet": parquet(pa.Table.from_pylist(ROWS)),
    "[odd] name*.jsonl": JSONL.encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_gives_the_clean_files_result(name):
    Path(name).write_bytes(SAME[name])
    run(name, "out.jsonl")
    assert [(row["id"], row["text"], row["error"], row["zip"]) for row in read("out.jsonl")] == CLEAN


REFUSED = {
    "latin.csv": ("prompt\nok\ncafé\n".encode("cp1252"), "latin.csv, line 3 has bytes .* --encoding"),
    "unmarked.txt": ("Hello".encode("utf-16-le"), "--encoding utf-16-le"),
    "book.xlsx": (zipped(""), "spreadsheet; save it as CSV"),
    "empty.jsonl": (b"\n \n", "has no rows"),
    "header.csv": (b"id,prompt\n", "has no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "damaged or cut short"),
    "cut.json": (json.dumps(ROWS).encode()[:-1], "no closing bracket"),
    "broken.json": (b'[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not valid JSON"),
    "cut.parquet": (SAME["in.parquet"][:-9], "cannot be read as Parquet"),
    "quote.csv": (b'id,prompt\n1,"open\n2,b\n', "line 2: a quote opens"),
    "twice.csv": (b"prompt,a,a\nx,1,2\n", "two columns are named 'a'"),
    "cases.csv": (b"prompt,Prompt\nx,y\n", "'prompt' and 'Prompt' have one name"),
    "question.csv": (b"id;question\n1;Why?\n", "columns are 'id', 'question'. Name one with --template"),
    "clash.jsonl": (b'{"prompt": "a"}\n{"prompt": "b", "Text": 1}', "'Text' clashes .* --rename 'Text=input_Text'"),
    "ids.jsonl": (
        b'{"id": 7, "prompt": "a"}\n\n{"id": "7", "prompt": "b"}',
        "id '7' at ids.jsonl, line 1 and .* line 3",
    ),
    "prose.jsonl": (b"Just a line\n", "no row can be used.* line 1: the row is not valid JSON"),
    "mystery": (b"Just a line\n", "give --input-format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_used_is_refused_before_any_row_runs(name, here):
    Path(name).write_bytes(REFUSED[name][0])
    with pytest.raises(ConfigError, match=REFUSED[name][1]):
        run(name, "out.jsonl", backend := Seeded())
    assert backend.requests == []
    assert [path.name for path in here.iterdir()] == [name]


def test_a_bad_row_is_an_error_row_with_its_line(monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_CHARS", 9000)
    lines = {
        b'{"prompt": "fine"}': None,
        b'{"prompt": "cut': "not valid JSON",
        b"[1, 2]": "must be a JSON object",
        b'{"prompt": 5}': "prompt must be a string",
        b'{"prompt": ""}': "no prompt or messages",
        b'{"prompt": "caf\xe9"}': "not in its encoding",
        b'{"prompt": "\\ud83d"}': "lone surrogate",
        b'{"prompt": "a", "messages": [{"role": "user"}]}': "both prompt and messages",
        b'{"messages": "Hi"}': "messages must be a list",
        b'{"prompt": "a", "temperature": -1}': "temperature must be",
        b'{"prompt": "a", "id": [1]}': "id must be a string or an integer",
        b'{"prompt": "NAN"}': "no finite logit",
        b'{"prompt": "' + b"x" * 5000 + b'"}': "the prompt has 5001 tokens",
        b'{"prompt": "' + b"x" * 10000 + b'"}': "longer than the limit",
        b'{"prompt": "a", "k": ' + b"[" * 2000 + b"]" * 2000 + b"}": "nested deeper",
        b'{"prompt": "fine too"}': None,
    }
    Path("in.jsonl").write_bytes(b"\n\n".join(lines))
    status = run("in.jsonl", "out.jsonl")
    assert (status.done, status.errors) == (16, 14)
    for index, (row, cause) in enumerate(zip(read("out.jsonl"), lines.values(), strict=True)):
        assert row["id"] == f"in.jsonl:{index + 1}"
        assert (row["text"] is None) == (row["finish_reason"] == "error") == bool(cause)
        assert not cause or (row["error"].startswith(f"in.jsonl, line {2 * index + 1}: ") and cause in row["error"])


def test_a_large_array_is_read_in_pieces(monkeypatch):
    monkeypatch.setattr(text, "READ_CHARS", 7)
    Path("in.json").write_text(json.dumps([{"prompt": "a]", "k": [1, {"b": "}"}]}, "bare", 12345678901], indent=1))
    run("in.json", "out.jsonl")
    first, second, third = read("out.jsonl")
    assert (first["k"], second["prompt_tokens"]) == ([1, {"b": "}"}], 5)
    assert third["error"].startswith("in.json, line 12: the row must be a JSON object")


def test_globs_folders_and_urls_name_rows_by_file_and_row(here):
    for name in ("b/x.txt.gz", "a/x.txt", "a/_SUCCESS"):
        (here / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "in" / name).write_bytes((gzip.compress if "gz" in name else bytes)(b"one\r\n\r\n two \n"))
    for number, given in enumerate(("in", "in/*/x.txt*", f"file://{here}/in/**/x.*")):
        run(given, f"{number}.jsonl", backend := Seeded())
        assert [row["id"] for row in read(f"{number}.jsonl")] == ["a/x.txt:1", "a/x.txt:2", "b/x.txt:1", "b/x.txt:2"]
        assert sorted(backend.prompts) == [" two ", " two ", "one", "one"]


def test_the_output_is_never_an_input():
    write("a.jsonl", ROWS)
    assert run("*.jsonl", "out.jsonl").rows == run("*.jsonl", "out.jsonl").rows == 3
    with pytest.raises(ConfigError, match="both an input and the output"):
        run("a.jsonl", "./a.jsonl", overwrite=True)


def test_a_template_takes_columns_as_plain_text():
    Path("in.csv").write_text("Text,n,doc,temperature\n{n} {0.__class__},3,d1,21.5\n")
    settings = {"rename": {"doc": "id", "temperature": "celsius"}, "keep": ["n"]}
    run("in.csv", "out.jsonl", backend := Seeded(), template="{{{n}}}: {text}", **settings)
    assert backend.prompts == ["{3}: {n} {0.__class__}"]
    assert backend.requests[0].sampling == SamplingParams(max_tokens=512, temperature=0.7, seed=row_seed("d1"))
    assert read("out.jsonl")[0].items() >= {"id": "d1", "n": "3", "celsius": "21.5"}.items()
    for template, cause in (("{txet}", "no column 'txet'"), ("{{text}}", "names no column"), ('{"a": 1}', "braces")):
        with pytest.raises(ConfigError, match=cause):
            run("in.csv", "other.jsonl", template=template)


def test_a_rows_own_fields_override_the_jobs():
    Path("in.csv").write_text(
        "prompt,Max_Tokens,stop,ignore_eos,seed,guided_choice,n\n"
        'a,4.0,"[""x"", ""y""]",TRUE,5,"[""yes"", ""no""]",2\n'
        "b,,12,,,,\n"
    )
    params = SamplingParams(max_tokens=6, top_k=3, seed=9, structured_outputs={"regex": "a+"})
    run("in.csv", "out.jsonl", backend := Seeded(), sampling_params=params)
    own = {"max_tokens": 4, "stop": ["x", "y"], "ignore_eos": True, "seed": 5, "n": 2}
    assert [request.sampling for request in backend.requests[-2:]] == [
        SamplingParams(**own, top_k=3, structured_outputs={"choice": ["yes", "no"]}),
        SamplingParams(
            max_tokens=6, top_k=3, stop="12", seed=row_seed("in.csv:2", 9), structured_outputs={"regex": "a+"}
        ),
    ]
    first, second = read("out.jsonl")
    assert [sample["text"] for sample in first["samples"]] == [answer(5, "a", 4), answer(6, "a", 4)]
    assert second["samples"] is None


def test_json_values_pass_through_as_they_were_written():
    values = '"a":0.1234567890123456789012,"b":1e999,"c":123456789012345678901234567890,"d":{"x": [1.50, "\\ud83d"]}'
    Path("in.jsonl").write_text(f'{{ {values}, "prompt" : "}}" , "e" : "\u2028" }}\n')
    run("in.jsonl", "out.jsonl")
    assert Path("out.jsonl").read_text().endswith(f'"error":null,{values},"e":"\\u2028"}}\n')


@pytest.mark.usefixtures("small_blocks")
def test_parquet_columns_pass_through_with_their_types():
    columns = {
        "when": pa.array([1_700_000_000_123_456_789, None] * 10, pa.timestamp("ns", "UTC")),
        "day": pa.array([datetime.date(2024, 2, 29)] * 20),
        "price": pa.array([Decimal("12345678901234567890.10")] * 20),
        "blob": pa.array([b"\xff\x00"] * 20),
        "kind": pa.array(["x", "y"] * 10).dictionary_encode(),
        "big": pa.array([2**64 - 1] * 20, pa.uint64()),
        "nested": pa.array([{"a": [1, None]}] * 20),
    }
    pq.write_table(pa.table({"prompt": ["p"] * 20, **columns}), "in.parquet", row_group_size=7)
    run("in.parquet", "out.parquet")
    given, got = (pq.read_table(name, columns=list(columns)) for name in ("in.parquet", "out.parquet"))
    assert (got.schema, got.to_pylist()) == (given.schema, given.to_pylist())
    run("in.parquet", "out.jsonl")
    assert (
        Path("out.jsonl")
        .read_text()
        .splitlines()[0]
        .endswith(
            '"when":"2023-11-14 22:13:20.123456789Z","day":"2024-02-29","price":12345678901234567890.10,"blob":"/wA=",'
            '"kind":"x","big":18446744073709551615,"nested":{"a":[1,null]}}'
        )
    )


@pytest.mark.usefixtures("small_blocks")
def test_parquet_has_one_schema_whatever_its_first_rows_hold():
    early = {"prompt": "a", "number": 1, "mixed": 1, "long": 2**60 + 1, "tags": [], "meta": {"a": 1}}
    late = {"prompt": "NAN", "number": 0.5, "mixed": "1", "long": 0.5, "tags": ["t"], "meta": {"b": "x"}, "new": True}
    run(write("in.jsonl", [early] * 10 + [late]), "out.parquet")
    table = pq.read_table("out.parquet")
    assert [str(field.type) for field in table.schema][:6] == ["string"] * 3 + ["int64"] * 2 + ["string"]
    rows = table.drop_columns(table.column_names[:5]).to_pylist()
    assert rows[0] == {"error": None, "number": 1, "mixed": "1", "long": str(2**60 + 1), "tags": [], "new": None} | {
        "meta": {"a": 1, "b": None}
    }
    assert rows[10] == {"error": "in.jsonl, line 11: no finite logit", "number": 0.5, "mixed": '"1"', "long": "0.5"} | {
        "tags": ["t"],
        "meta": {"a": None, "b": "x"},
        "new": True,
    }


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_output_can_be_compressed(ending):
    for name in ("out.jsonl", f"out.jsonl.{ending}"):
        run(write("in.jsonl", ROWS), name)
    with lzma.open(name) if ending == "xz" else pa.input_stream(name) as file:
        assert file.read() == Path("out.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("content", "prompts", "warning"),
    [
        ("prompt\nfirst\nsecond\nPrompt; then answer\n", ["first", "second", "Prompt; then answer"], ""),
        ("Prompt,March export\nid,prompt\n1,first\n", ["first"], "line 2 is taken as the header"),
        ("id,prompt,topic\n1,first\n", ["first"], "line 2: fewer cells"),
        ('id\tprompt\n1\t"first\n2\t5"\n', ["first\n2\t5"], "line 2: a quoted cell takes in further lines"),
    ],
)
def test_a_row_is_not_taken_for_the_header_and_a_doubt_is_told(content, prompts, warning, caplog):
    Path("doubtful.csv").write_text(content)
    run("doubtful.csv", "out.jsonl", backend := Seeded())
    assert sorted(backend.prompts[-len(prompts) :]) == sorted(prompts)
    assert (len(read("out.jsonl")), caplog.text.count("doubtful.csv, line")) == (len(prompts), bool(warning))
    assert warning in caplog.text


def test_a_header_that_returns_in_another_order_is_refused():
    Path("in.csv").write_text("id,prompt\n1,a\nprompt,id\nb,2\n")
    with pytest.raises(ConfigError, match="line 3: the header again"):
        run("in.csv", "out.jsonl")


@pytest.mark.parametrize(
    "kinds",
    [(pa.timestamp("ns"), pa.timestamp("us")), (pa.int64(), pa.uint64()), (pa.float64(), pa.decimal128(22, 2))],
)
def test_types_that_cannot_be_joined_whole_are_refused_before_any_row_runs(kinds):
    for index, kind in enumerate(kinds):
        pq.write_table(pa.table({"prompt": ["a"], "k": pa.array([1], kind)}), f"in-{index}.parquet")
    with pytest.raises(ConfigError, match="give it one type"):
        run("in-*.parquet", "out.parquet")


def test_a_view_column_and_a_number_too_large_for_a_double_pass_through():
    pq.write_table(pa.table({"prompt": ["a", "b"], "k": pa.array(["x", "y"], pa.string_view())}), "in.parquet")
    Path("in.jsonl").write_text('{"prompt": "a", "k": 1e400}\n')
    for name, kept in (("in.parquet", ["x", "y"]), ("in.jsonl", ["1e400"])):
        run(name, output := f"{name}.parquet")
        assert pq.read_table(output)["k"].to_pylist() == kept
