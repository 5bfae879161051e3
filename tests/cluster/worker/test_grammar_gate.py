from kvbaton.cluster.messages import Prefill, Release
from kvbaton.cluster.worker.grammar_gate import GrammarGate
from kvbaton.engine.request import Request, Sampling
from kvbaton.engine.scheduling.sequence import Priority


def prefill(sequence_id, grammar):
    return Prefill(sequence_id, Request((1,), 1, Sampling(grammar=grammar)), Priority(False, 0, 0.0), False, None)


def open_gate():
    wanted, forgotten = [], []
    return GrammarGate(lambda: wanted.append(None), forgotten.append), wanted, forgotten


def test_only_a_grammars_own_sequences_wait_and_the_shortest_is_compiled_first():
    gate, wanted, _ = open_gate()
    commands = [prefill(0, "a long one"), prefill(1, "short"), prefill(2, None), prefill(3, "short")]
    assert list(map(gate.holds, commands)) == [True, True, False, True] and len(wanted) == 2
    assert gate.begin_compiling() == "short"
    assert gate.end_compiling("short") == [commands[1], commands[3]]
    assert not gate.holds(prefill(4, "short")) and len(wanted) == 2


def test_nothing_is_compiled_or_begun_for_a_client_that_has_left():
    gate, _, _ = open_gate()
    assert gate.holds(prefill(0, "first")) and gate.holds(prefill(1, "second"))
    assert gate.begin_compiling() == "first"
    assert not gate.holds(Release(0)) and not gate.holds(Release(1))
    assert gate.end_compiling("first") == [] and gate.begin_compiling() is None


def test_idle_grammars_are_forgotten_and_one_in_use_is_not():
    gate, _, forgotten = open_gate()
    for number in range(20):
        gate.holds(prefill(number, str(number)))
        gate.end_compiling(gate.begin_compiling())
        if number:
            gate.holds(Release(number))
    assert forgotten == ["1", "2", "3"]
