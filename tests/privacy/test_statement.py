import importlib.metadata
import json
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import fastdp
from tests.training import make_private, records, repeatable_sampling, train  # noqa: F401


def trained(size=120, batch_size=30, **options):
    loader = DataLoader(records(size), batch_size=batch_size)
    engine, model, optimizer, loader = make_private(loader=loader, **options)
    train(model, optimizer, loader)
    return engine


def test_it_states_the_guarantee_as_json_and_as_text():
    engine = trained(noise_multiplier=1.25)
    statement = engine.privacy_statement(1e-5)
    facts, text = json.loads(statement.to_json()), str(statement)
    assert facts == statement.to_dict()
    assert (facts["epsilon"], facts["delta"]) == (engine.get_epsilon(1e-5), 1e-5)
    assert (facts["unit"], facts["steps"], facts["accountant"]) == ("one record", 4, "pld")
    assert facts["neighbouring_relation"] == "add or remove one unit"
    settings = {"sampling": "poisson", "sample_rate": 0.25, "noise_multiplier": 1.25}
    assert (settings | {"max_grad_norm": 0.9}).items() <= facts["stages"][0].items()
    assert facts["versions"]["torch"] == importlib.metadata.version("torch")
    rows = dict(map(str.strip, line.split(":", 1)) for line in text.split("\n\n")[1].splitlines())
    assert 0 <= float(rows["Epsilon (ε)"]) - facts["epsilon"] < 1e-3
    assert (rows["Clipping bound C"], rows["Noise multiplier σ"]) == ("0.9", "1.25")
    assert "Poisson" in rows["Sampling"] and fastdp.__version__ in rows["Versions"]
    assert all(gap[:40] in text for gap in facts["not_covered"])


@pytest.mark.parametrize("options", [{}, {"clipping": "adaptive", "unclipped_num_std": 5.0}])
def test_it_is_the_same_for_other_data(options):
    first, second = (
        trained(size, sample_rate=0.25, privacy_unit=torch.arange(size) // each, **options)
        for size, each in ((120, 2), (77, 5))
    )
    assert first.privacy_statement(1e-5) == second.privacy_statement(1e-5)
    assert first.privacy_statement(1e-5).to_dict()["unit"] == "all records with one id"


def test_it_covers_the_steps_of_a_checkpoint_with_their_own_settings():
    engine = fastdp.PrivacyEngine(accountant="rdp")
    saved = json.dumps(trained(max_grad_norm=0.5).accountant.state_dict())
    engine.accountant.load_state_dict(json.loads(saved))
    engine.accountant.step(noise_multiplier=3.0, sample_rate=0.25, steps=2)
    statement = trained(engine=engine, noise_multiplier=2.0).privacy_statement(1e-5)
    stages = [(one["steps"], one["max_grad_norm"]) for one in statement.to_dict()["stages"]]
    assert stages == [(4, 0.5), (2, None), (4, 0.9)]
    assert "from 0.5 to 0.9" in str(statement) and "from 1 to 3" in str(statement)


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
def test_disjoint_batches_have_another_relation():
    facts = trained(poisson_sampling=False).privacy_statement(1e-5).to_dict()
    assert "no gradient" in facts["neighbouring_relation"]
    assert [(one["sampling"], one["steps"]) for one in facts["stages"]] == [("disjoint", 1)]


def test_it_says_when_there_is_no_guarantee():
    noiseless = trained(noise_multiplier=0.0).privacy_statement(1e-5)
    assert json.loads(noiseless.to_json())["epsilon"] is None
    assert str(noiseless).startswith("This training is not private")
    seeded = trained(noise_generator=torch.Generator()).privacy_statement(1e-5)
    assert "knows the seed" in seeded.to_dict()["not_covered"][0]
    assert "seed" not in str(fastdp.PrivacyEngine().privacy_statement(1e-5))


def test_steps_for_different_units_have_no_statement():
    engine = trained(privacy_unit=torch.arange(120) // 2)
    engine.accountant.load_state_dict(trained().accountant.state_dict())
    with pytest.raises(fastdp.FastDPError, match="different units"):
        engine.privacy_statement(1e-5)


def test_a_large_delta_draws_a_warning():
    engine = trained()
    with pytest.warns(UserWarning, match="δ=0.01 is not small"):
        engine.privacy_statement(0.01)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        engine.privacy_statement(0.005)


@pytest.mark.parametrize("damage", [[], [{"unit": 3}], [{"colour": "red"}], "text"])
def test_a_damaged_method_is_refused(damage):
    state = {"version": 1, "runs": {"a": [(1.0, 0.5, 2)]}, "methods": {"a": damage}}
    with pytest.raises(ValueError, match="damaged"):
        fastdp.Accountant().load_state_dict(state)


def test_it_claims_nothing_that_is_not_on_record():
    ids = torch.arange(120) // 2
    engine = trained(privacy_unit=ids, max_records_per_unit=1, noise_generator=torch.Generator())
    before = engine.privacy_statement(1e-5)
    engine.accountant.history = list(engine.accountant.history)
    assert engine.privacy_statement(1e-5) == before and "records of a unit" in str(before).lower()
    engine.accountant.history = [*engine.accountant.history, (2.0, 0.5, 1)]
    after = engine.privacy_statement(1e-5)
    assert "by hand" in str(after) and "records of a unit" not in str(after).lower()
    assert [stage["seeded"] for stage in after.to_dict()["stages"]] == [True, None]
