"""Whose values `dualtd solve` prints."""

import pytest

from dualtd_jax import cli

# Waiting is free and comes first, but only going on ends an episode. The pit has no way out.
MODEL = """state,action,next_state,probability,reward,terminated
home,wait,home,1,0,false
home,go,road,1,0,false
road,wait,road,1,0,false
road,go,town,1,4,true
road,jump,pit,1,9,false
pit,wait,pit,1,-1,false
"""


@pytest.fixture
def solve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.csv").write_text(MODEL)

    def run(arguments):
        return cli.main(["solve", *arguments.split()]), *capsys.readouterr()

    return run


def test_optimal_values_and_actions_that_serve_as_a_policy_file(solve, tmp_path):
    _, table, said = solve("model.csv --gamma 1 --optimal")
    assert table.split()[0] == "state,value,action"
    assert set(table.split()[1:]) == {"home,4,go", "road,4,go", "town,0,", "pit,-inf,wait"}
    assert "an optimal policy" in said

    (tmp_path / "best.csv").write_text(table)
    _, table, said = solve("model.csv --gamma 0.5 --policy best.csv")
    assert "home,2" in table.split()
    assert "the policy in best.csv" in said
    status, table, said = solve("model.csv --gamma 0.5 --policy best.csv --optimal")
    assert (status, table) == (2, "")
    assert "would ignore --policy" in said


def test_a_policy_that_was_not_given_is_named(solve):
    assert "the uniform policy" in solve("model.csv --gamma 0.5")[2]
    assert "the problem's own policy" in solve("collision --gamma 0.5")[2]
