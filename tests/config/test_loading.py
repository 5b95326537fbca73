import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simmaster import ConfigError
from simmaster.config.loading import dump_config, load_config, parse_override, shipped_configs
from simmaster.config.values import Schedule, value_at

CLEAN = """\
env:
  id: CartPole-v1
  kwargs:
    tolerance: 1e-3
algorithm:
  lr: 1e-4
  gamma: &discount 0.9
  gae_lambda: *discount
  clip: *discount
run:
  steps: 1e7
  return_window: 10_000
"""


def load(text, *overrides):
    Path("my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("my.yaml", dict(map(parse_override, overrides)))


def test_numbers_mean_what_was_meant():
    config = load(CLEAN)
    assert config.env.kwargs == {"tolerance": 0.001}
    assert (config.algorithm.lr, config.algorithm.gae_lambda, config.algorithm.clip) == (0.0001, 0.9, 0.9)
    assert (config.run.steps, config.run.return_window) == (10_000_000, 10_000)
    assert type(config.run.steps) is int


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(" ", "\u00a0"),
        f"# caf\xe9\n{CLEAN}".encode("cp1252"),
        f"%YAML 1.1\n---\n{CLEAN}...\n",
        CLEAN + "policy:\n  # network: mlp\n",
        CLEAN.replace("  steps: 1e7\n", "") + "run.steps: '1e7'\n",
        CLEAN.replace("  lr: 1e-4", "  <<: {lr: 1e-4, gamma: 0.5}"),
    ],
    ids=range(11),
)
def test_a_file_as_people_save_it_gives_the_clean_result(variant):
    assert load(variant) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm:\n  gamma: 99", "my.yaml, line 3: algorithm.gamma must be less than or equal to 1, not 99"),
        ("algorithm:\n  gama: 0.9", "line 3: unknown key 'algorithm.gama'. Did you mean 'algorithm.gamma'?"),
        ("algorithm:\n  lr: 1\n  lr: 2", "line 4: algorithm.lr is given twice, first on line 3"),
        ("algorithm:\n  lr: 1\nalgorithm.lr: 2", "algorithm.lr is given twice"),
        ("algorithm:\n\tlr: 1", "line 3: YAML does not allow a tab"),
        ("algorithm:\n  lr:1\n  gamma: 1", "line 3: write each key as `key: value`"),
        ("algorithm:\n  learning_rate: 1", "Did you mean 'algorithm.lr'?"),
        ("eval.deterministic: true", "Did you mean 'eval.greedy'?"),
        ("eval.eval_freq: 5", "Did you mean 'eval.every_steps'?"),
        ("algorithm.target_kl: 0.1", "No key ends an update early"),
        ("policy.net_arch: [8]", "Did you mean 'policy.network_kwargs.hidden'?"),
        ("policy: MlpPolicy", "Leave it out"),
        ("algorithm:\n  name: pop", "algorithm.name cannot be 'pop'. Did you mean 'ppo'?"),
        ("algorithm:\n  lr: [[5, 1], [0, 0]]", "rising steps"),
        ("algorithm:\n  lr: .nan", "algorithm.lr must be a finite number"),
        ("algorithm:\n  epochs: true", "algorithm.epochs must be a number, not true"),
        ("algorithm:\n  epochs: 2.5", "must be a whole number, not 2.5"),
        ("algorithm:\n  epochs:", "algorithm.epochs must be a valid integer, not empty"),
        ("algorithm: {name: impala, clip: 0.1}", "algorithm.clip is a key of ppo only"),
        ("algorithm: {name: impala, c_clp: 2}", "Did you mean 'algorithm.c_clip'?"),
        ("master: {clas: a.py:A}", "Did you mean 'master.class'?"),
        ("env.action_space: {type: discrete, n: 2}", "env.id has spaces of its own"),
        ("simulators: {launcher: none}", "simulators.listen is required"),
        ("simulators: {listen: 5555}", "simulators.listen must be like tcp://127.0.0.1:5555"),
        ("simulators: {listen: 'tcp://*:5555'}", "set simulators.insecure=true"),
        ("steps: 5", "unknown key 'steps'. Did you mean 'run.steps'?"),
        ("run:\n  steps: 1,000", "run.steps must be a number such as 0.5, 1e6 or 1_000_000, not '1,000'"),
        ("run:\n  device: gpu", "run.device cannot be 'gpu'"),
        ("algorithm: impala", "Did you mean algorithm.name: impala?"),
        ("run: 5", "run must be a section"),
        ("simulators:\n  processes: atuo", "Did you mean 'auto'?"),
        ("simulators:\n  processes:", "simulators.processes must be auto or a whole number, not empty"),
        ("run:\n  compile: eager", "run.compile must be auto, true or false, not 'eager'"),
        ("simulators:\n  processes: -1", "simulators.processes must be greater than or equal to 0, not -1"),
        ("policy:\n  network: nature", "Did you mean 'nature_cnn'?"),
        ("env.kwargs: {slippery: no}", "ambiguous slippery: no. Write false, or 'no' in quotes"),
        ("env.kwargs: {x: !!python/object/apply:os.getcwd []}", "line 2: the tag"),
        ("env.kwargs: &loop {x: *loop}", "nest too deeply"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_fix(text, message):
    with pytest.raises(ConfigError) as error:
        load(f"env: {{id: CartPole-v1}}\n{text}\n")
    assert message in str(error.value)


def test_aliases_cannot_expand_without_bound():
    levels = [f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '0'] * 10)}]" for n in range(12)]
    with pytest.raises(ConfigError, match="aliases repeat"):
        load("env.kwargs:\n" + "\n".join(levels))


@pytest.mark.parametrize(
    ("text", "message"), [("", "is empty"), ("[1]", r"holds \[1\]"), ("run: {}", r"env\.id is required")]
)
def test_a_file_that_is_no_config_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_a_missing_file_offers_the_nearest():
    with pytest.raises(ConfigError, match=r"Did you mean 'atari\.yaml'"):
        load_config("atri.yaml")


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_unless_a_file_has_it(name):
    assert load_config(name) == load_config(Path(name).stem) == load_config(shipped_configs()[name])
    Path(name).write_text("env: {id: Mine-v0}")
    assert load_config(name).env.id == "Mine-v0"


def test_overrides_are_typed_and_leave_their_neighbours():
    config = load(CLEAN, "run.steps=1e3", "env.kwargs.sizes=[1, 2]", "run.dir=010", "policy={network: mlp}")
    assert (config.run.steps, config.run.return_window, config.run.dir) == (1000, 10_000, str(Path.cwd() / "010"))
    assert config.env.kwargs == {"tolerance": 0.001, "sizes": [1, 2]}
    assert config.policy.network == "mlp"


def test_an_empty_section_changes_nothing():
    assert load(CLEAN, "algorithm={}", "env={}") == load(CLEAN)


@pytest.mark.parametrize("word", ["null", "None", "none"])
def test_an_override_can_remove_a_limit(word):
    assert load(CLEAN + "  seconds: 5\n", f"run.seconds={word}").run.seconds is None
    assert load(CLEAN + "  dir: out\n", f"run.dir={word}").run.dir is None


@pytest.mark.parametrize("wrappers", ["a:b", "[a:b]", "{id: a:b}", "[{id: a:b, kwargs: {scale: 1}}]"])
def test_an_override_reaches_one_wrapper_however_the_list_was_written(wrappers):
    text = f"env:\n  id: CartPole-v1\n  wrappers: {wrappers}\n"
    (wrapper,) = load(text, "env.wrappers.0.kwargs.scale=2").env.wrappers
    assert (wrapper.id, wrapper.kwargs) == ("a:b", {"scale": 2})
    Path("mine.py").touch()
    for key in ("env.wrappers.0", "env.wrappers.0.id"):
        assert load(text, f"{key}=mine.py:Mine").env.wrappers[0].id == f"{Path('mine.py').absolute()}:Mine"


def test_an_override_of_one_item_leaves_the_others_and_the_callers_own_alone():
    given = {"env": {"id": "CartPole-v1", "kwargs": {"sizes": (1, [2, 3])}}}
    assert load_config(given, {"env.kwargs.sizes.1.0": 5}).env.kwargs == {"sizes": (1, [5, 3])}
    assert given["env"]["kwargs"] == {"sizes": (1, [2, 3])}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.steps", "not an override"),
        ("run.steps=", "has no value"),
        ("run.steps.x=1", "not a section"),
        ("env.wrappers.0.kwargs.scale=1", r"env.wrappers is \[\], a list with no item 0"),
    ],
)
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        load(CLEAN, override)


def test_the_callers_dict_is_left_alone():
    given = {"env": {"id": "A-v0", "kwargs": {"a": 1}}}
    assert load_config(given, {"env.kwargs.b": 2}).env.kwargs == {"a": 1, "b": 2}
    assert given == {"env": {"id": "A-v0", "kwargs": {"a": 1}}}


words = st.text() | st.sampled_from(["no", "None", "1e3", "010", "null", "2020-01-01", "a:", "a: b # c", "\u00a0"])
arguments = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(words, arguments, max_size=3), st.floats(0, 1), st.integers(1, 10**15))
def test_a_saved_config_loads_as_it_was(kwargs, rate, steps):
    settings = {"env.id": "A-v0", "env.kwargs": kwargs, "algorithm.lr": [[0, rate], [steps, 0]], "run.steps": steps}
    config = load_config(settings)
    assert load(dump_config(config)) == config


@given(st.text(alphabet="env:id{}[]&*a1 -\n\t'\"!|>?<%#.,=", max_size=40))
def test_any_text_is_a_config_or_a_config_error(text):
    try:
        assert load(text).env.id
    except ConfigError as error:
        assert str(error)  # noqa: PT017


def test_a_callable_is_marked_in_the_saved_config_and_must_be_given_again():
    text = dump_config(load_config({"env.id": lambda: None}))
    with pytest.raises(ConfigError, match=r"env\.id was a Python object"):
        load(text)
    assert load(text, "env.id=CartPole-v1").env.id == "CartPole-v1"


def test_a_schedule_is_linear_between_its_points_and_flat_beyond():
    assert [value_at(Schedule([(10, 1.0), (20, 0.0)]), step) for step in (0, 15, 99)] == [1.0, 0.5, 0.0]


def test_params_are_read_as_kwargs_are_and_merge_with_an_override():
    config = load("env: {id: A-v0, params: {weights: {1: 0.9}, speeds: {0.5: slow}}}", "env.params={a.b: 1}")
    assert config.env.params == {"weights": {1: 0.9}, "speeds": {0.5: "slow"}, "a.b": 1}
    assert load(dump_config(config)) == config
    with pytest.raises(ConfigError, match="ambiguous wind: no"):
        load("env: {id: A-v0, params: {wind: no}}")


@pytest.mark.parametrize("key", ["normalize_advantages", "clip_range_vf", "clip_vloss", "num_minibatches"])
def test_a_key_that_only_shares_a_word_with_one_of_ours_gets_no_hint(key):
    with pytest.raises(ConfigError, match="The keys there are"):
        load(CLEAN, f"algorithm.{key}=1")


@pytest.mark.parametrize("digits", ["1" * 30_000, "0x" + "f" * 30_000], ids=["decimal", "hexadecimal"])
def test_a_number_with_thousands_of_digits_is_refused(digits):
    with pytest.raises(ConfigError, match="line 2: this number has over 300 digits"):
        load(f"env: {{id: A-v0}}\nrun: {{steps: {digits}}}")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_a_value_that_cannot_be_read_as_text_is_refused_with_the_cure(encoding):
    with pytest.raises(ConfigError, match="as UTF-8"):
        load("env: {id: A-v0, kwargs: {town: Gen\xe8ve}}".encode(encoding))
