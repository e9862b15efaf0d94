"""Files as people save them give what a clean one gives, or a message that names the cause."""

import csv
import io
import pickle
import unicodedata

import gymnasium
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax import cli
from dualtd_jax.files import reading

CLEAN = """state,action,next_state,probability,reward,terminated
home,walk,café,0.25,1.5,false
home,walk,home,0.75,-1234.5,false
home,wait,home,1,0,false
café,pay,end,1,2000,true
"""
HOME = (0.5 * (0.25 * 1.5 - 0.75 * 1234.5) + 0.5 * 0.125 * 2000) / (1 - 0.5 * 0.875)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": lines(
        lambda x: ",".join(f'"{c.replace(".", ",")}"' for c in x.split(","))
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "one accent apart": CLEAN.replace("é", unicodedata.normalize("NFD", "é"), 1),
    "case": CLEAN.replace("next_state", "Next State").replace("true", "TRUE").replace("rew", "REW"),
    "other names": CLEAN.replace(CLEAN.split()[0], "s,a,s',p,r,done"),
    "names with ids": CLEAN.replace("state,action,next_state", "idstatefrom,idaction,idstateto"),
    "short names beside the full": lines(lambda x: x + (",s,a,p,r" if "rew" in x else ",1,2,3,4")),
    "a no-break space": CLEAN.replace("wait,home", "wait,home\u00a0"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "title": f'My model, "second try\nsep=,\nstate of the art;;\n\n{CLEAN}',
    "column order": lines(lambda x: ",".join(x.split(",")[::-1])),
    "more columns": lines(lambda x: f"7,{x},duration,,"),
    "empty flags": CLEAN.replace("false", ""),
    "thousands": CLEAN.replace("-1234.5", '"-1,234.5"').replace("2000", '"2,000"'),
    "german thousands": GERMAN.replace("-1234,5", "−1\u202f234,5").replace("2000", "2.000"),
    "fractions": CLEAN.replace("0.25", "1/4").replace("0.75", "75%"),
    "two files joined": CLEAN.replace("café,pay", CLEAN.splitlines()[0] + "\n# part 2\ncafé,pay"),
}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="mine.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("variant", SAME)
def test_a_saved_csv_reads_like_a_clean_one(variant, saved, x64):
    problem = dtd.load_problem(saved(SAME[variant]))
    assert list(problem.state_labels) == ["home", "café", "end"]
    assert list(problem.action_labels) == ["walk", "wait", "pay"]
    np.testing.assert_allclose(dtd.exact.values(problem, 0.5), [HOME, 2000, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (CLEAN.splitlines()[0], "no rows"),
        (CLEAN.replace("probability", "chance"), "no column 'probability'.*'chance'"),
        (CLEAN.replace("terminated", "terminted"), "'terminted' would be ignored"),
        (CLEAN.replace("terminated", "ended"), "call it 'terminated'"),
        (lines(lambda x: f"{x},{x.split(',')[4]}"), "two columns are called reward"),
        ("title\n" + CLEAN.replace("0.75", "0,75"), "row 4 has 7 cells"),
        (CLEAN.replace("0.25", "0,25"), "row 2 has 7 cells"),
        (CLEAN.replace("1.5", "#REF!"), "row 2, reward is '#REF!'"),
        (CLEAN.replace("1.5", "nan"), "row 2, reward is 'nan'"),
        (CLEAN.replace("1.5", ""), "row 2, reward is empty"),
        (CLEAN.replace("0.25", "-0.25"), "row 2, probability is '-0.25'"),
        (CLEAN.replace("true", "perhaps"), "row 5, terminated is 'perhaps'"),
        (CLEAN.replace("0.25", "0.2"), "state 'home', action 'walk' .* sum to 0.95"),
        (CLEAN.replace("walk,café", "walk,cafe"), "state 'cafe' has no outcomes"),
        (CLEAN.replace("wait", '"wait'), "quotation mark"),
        ("state;action;next_state;probability;reward\na;x;a;1;1.234", "'1.234'; .*thousands"),
        ('state,action,next_state,probability,reward\na,x,a,1,"1,234"', "'1,234'; .*thousands"),
        (b"PK\x03\x04\x00\x00", "not plain text"),
    ],
)
def test_what_cannot_be_read_is_named(content, message, saved):
    with pytest.raises(ValueError, match=rf"mine\.csv: .*{message}"):
        dtd.load_problem(saved(content))


def solved(capsys, *arguments):
    assert cli.main(["solve", *map(str, arguments)]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["state", "value"]
    return {state: float(value) for state, value in rows}


def test_solve_keeps_labels_as_text(saved, capsys):
    labels = ["01", "1", "1.0", "NA", "-1", 'a,"b"', "λ\n2", "=1+1"]
    rows = [(label, "go", "1", 1, number, "yes") for number, label in enumerate(labels)]
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [CLEAN.splitlines()[0].split(","), *rows, ("x", "go", "1", 1, 0, 0)]
    )
    found = solved(capsys, saved(buffer.getvalue()), "--gamma", 1)
    assert found == dict(zip([*labels[:-1], "'=1+1", "x"], [*range(8), 1], strict=True))


def test_solve_is_exact_and_takes_names_and_policies(saved, capsys):
    assert solved(capsys, "random_walk", "--gamma", 1)["1"] == pytest.approx(1 / 6, rel=1e-14)
    (taxi,) = (name for name in gymnasium.registry if name.startswith("Taxi"))
    assert len(solved(capsys, taxi, "--gamma", 0.9)) == 500
    policy = saved("state,action\nhome,wait\ncafé,pay", "policy.csv")
    assert solved(capsys, saved(CLEAN), "--gamma", 0.5, "--policy", policy)["home"] == 0
    assert cli.main(["solve", str(saved(CLEAN)), "--gamma", "1", "--policy", str(policy)]) == 2
    assert "never terminate from state 'home'" in capsys.readouterr().err


def test_a_table_that_ends_by_going_back_to_its_start(saved, capsys):
    path = saved(CLEAN.splitlines()[0] + "\nstart,go,mid,1,1,false\nmid,go,start,1,5,true")
    with pytest.raises(ValueError, match="'start' comes first, but outcomes terminate into it"):
        dtd.load_problem(path)
    start = saved("state,probability\nstart,1", "start.csv")
    assert solved(capsys, path, "--gamma", 1, "--initial", start) == {"start": 6, "mid": 5}


def test_numbered_states_come_in_order_however_they_are_written(saved):
    content = "state,action,next_state,probability,reward\n10,0,2.0,1,0\n2,0,10.0,1,0\n"
    assert list(dtd.load_problem(saved(content)).state_labels) == ["2", "10"]


@pytest.mark.parametrize(
    "content",
    [
        "state,action,probability\ncafé,pay,1\nhome,wait,0.75\nhome,walk,0.25",
        "Policy\nWait;State;pay;walk\n0,75;home;;0,25\n0;café;1;0\nNaN;end;NaN;NaN",
    ],
)
def test_a_policy_from_a_file(content, saved):
    problem = dtd.load_problem(saved(CLEAN), saved(content, "policy.csv"))
    assert problem.policy[:2].tolist() == [[0.25, 0.75, 0], [0, 0, 1]]


def test_features_a_start_and_terminal_states_from_files(saved):
    start = saved("state,probability\nhome,1", "start.csv")
    problem = dtd.load_problem(saved(CLEAN), initial=start, terminal=["café"])
    assert (problem.initial.tolist(), problem.terminal.tolist()) == ([1, 0, 0], [0, 1, 1])
    features = saved(",a,state,b\n0,3,café,4\n1,1,home,2", "features.csv")
    assert dtd.load_features(features, problem).tolist() == [[1, 2], [3, 4], [0, 0]]


@pytest.mark.parametrize(
    ("load", "content", "message"),
    [
        (dtd.load_policy, "state,action\nhome,walk", "state 'café' sum to 0"),
        (dtd.load_policy, "state,action\nhome,run", "row 2, action is 'run'"),
        (dtd.load_policy, "state,walk,run\nhome,1,0", "'run' is not one of the actions"),
        (dtd.load_features, "state,a\nhome,1", "state 'café' has no row"),
        (dtd.load_features, "state,a\nhome,1\nhome,2", "row 3, state is 'home'; it has a row"),
        (dtd.load_features, "1,2\n3,4", "no header"),
    ],
)
def test_bad_policies_and_features(load, content, message, saved):
    with pytest.raises(ValueError, match=message):
        load(saved(content, "other.csv"), dtd.load_problem(saved(CLEAN)))


def test_npz_in_both_forms(arrays, problem, tmp_path, x64):
    moved = {name: arrays[name].transpose(1, 0, 2) for name in ("transitions", "rewards")}
    np.savez(tmp_path / "a.npz", **arrays | moved, layout="ASN", state_labels=list("abcdef"))
    np.savez_compressed(tmp_path / "b.npz", **problem.outcomes._asdict())
    np.save(tmp_path / "policy.npy", arrays["policy"])
    both = (
        dtd.load_problem(tmp_path / "a.npz"),
        dtd.load_problem(tmp_path / "b.npz", tmp_path / "policy.npy"),
    )
    for loaded in both:
        np.testing.assert_allclose(dtd.exact.values(loaded, 0.9), dtd.exact.values(problem, 0.9))
    assert both[0].state_labels[-1] == "f"
    np.savez(tmp_path / "c.npz", **arrays, terminals=[0])
    with pytest.raises(ValueError, match="did you mean 'terminal'"):
        dtd.load_problem(tmp_path / "c.npz")


def test_nothing_is_unpickled(tmp_path, saved):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    np.savez(tmp_path / "a.npz", transitions=np.array([Touches()]), rewards=[0])
    for path in tmp_path / "a.npz", saved(pickle.dumps(Touches()), "b.npz"):
        with pytest.raises(ValueError, match="cannot be read"):
            dtd.load_problem(path)
    assert not (tmp_path / "touched").exists()


def test_files_past_the_limits_and_missing_ones(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_TEXT_BYTES", 100)
    monkeypatch.setattr(reading, "MOST_ARRAY_BYTES", 10**4)
    np.savez_compressed(tmp_path / "packed.npz", transitions=np.zeros(10**4))
    for path in saved(CLEAN), tmp_path / "packed.npz":
        with pytest.raises(ValueError, match="the most is 10"):
            dtd.load_problem(path)
    with pytest.raises(ValueError, match=r"absent\.csv: No such file"):
        dtd.load_problem(tmp_path / "absent.csv")


def test_a_problems_columns_are_mapped_and_so_are_its_other_files(saved):
    path = saved(CLEAN.replace("probability,reward,terminated", "chance,payoff,ended"))
    policy = {"file": saved("s,do\nhome,wait\ncafé,pay", "a.csv"), "columns": {"do": "action"}}
    start = {"file": saved("room,p\ncafé,1", "b.csv"), "columns": {"room": "state"}}
    columns = {"chance": "probability", "payoff": "reward", "ended": "terminated"}
    problem = dtd.load_problem(path, policy, initial=start, columns=columns)
    assert dtd.exact.start_value(problem, 0.5) == 2000
    assert problem.policy[0].tolist() == [0, 1, 0]
    features = saved("room,s,note\nhome,1,x\ncafé,2,y", "c.csv")
    found = dtd.load_features(features, problem, columns={"room": "state", "note": None})
    assert found.tolist() == [[1], [2], [0]]


def test_an_action_may_be_called_like_a_column(saved):
    problem = dtd.Problem.from_outcomes(0, [0, 1, 2], 0, 1, 0, action_labels=["a", "p", "s"])
    policy = dtd.load_policy(saved("state,s,a,p\n0,0.5,0.125,0.375"), problem)
    assert policy.tolist() == [[0.125, 0.375, 0.5]]


@pytest.mark.parametrize("word", ["-inf", "-Infinity", "−∞"])
def test_a_reward_of_minus_infinity_reaches_the_problem(word, saved, monkeypatch):
    rewards = []
    monkeypatch.setattr(dtd.Problem, "from_outcomes", lambda *x, **_: rewards.extend(x[4]))
    content = CLEAN.replace("wait,home,1,0", f"wait,home,1,{word}")
    dtd.load_problem(saved(content), terminal=["end"])
    assert rewards == [1.5, -1234.5, -np.inf, 2000]
    with pytest.raises(ValueError, match=r"row 4, reward is 'inf'; write a finite"):
        dtd.load_problem(saved(content.replace(word, "inf")))
    with pytest.raises(ValueError, match=r"row 4, reward is .*; write a finite"):
        dtd.load_log(saved(content))


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["кот", "кит", "кота"], "utf-8"),
        (["кота", "кита", "дом"], "cp866"),
        (["кот", "кота", "а"], "cp1251"),
        (["猫", "犬", "鳥"], "shift_jis"),
        (["a b", "a\u00a0c", unicodedata.normalize("NFD", "é")], "utf-16"),
        (["1", "01", "+1"], "utf-8"),
        ([2**53, 2**53 + 1, 2**53 + 2], "utf-8"),
        ([2**64, 2**64 + 1, 2**64 + 2], "utf-32"),
    ],
)
def test_labels_that_differ_stay_different(labels, encoding, saved):
    rows = "".join(f"{label},go,{label},1,{n}\n" for n, label in enumerate(labels))
    path = saved(f"state,action,next_state,probability,reward\n{rows}".encode(encoding))
    assert sorted(dtd.load_problem(path).expected_reward) == [0, 1, 2]
    assert len(set(dtd.load_log(path).steps.state)) == 3


def test_only_accents_are_normalised(saved):
    names = ["\ufa10", "\u585a", "é"]  # two Japanese names that NFC would make one
    path = saved("state,reward,terminated\n\ufa10,1,1\n\u585a,1,1\né,1,1\ne\u0301,1,1")
    assert dtd.load_log(path, names).steps.state.tolist() == [0, 1, 2, 2]
    with pytest.raises(ValueError, match="may be one"):
        dtd.load_log(path)


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [(["лис", "лиса"], "cp866"), (["а", "б"], "cp866"), (["est", "está"], "cp850")],
)
def test_a_letter_that_reads_as_a_space_is_not_dropped(labels, encoding, saved):
    rows = "".join(f"{label},1\n" for label in labels * 2)
    with pytest.raises(ValueError, match="save it as UTF-8"):
        dtd.load_log(saved(f"state,reward\n{rows}".encode(encoding)))
