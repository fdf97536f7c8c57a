import json

import pytest
from support import make_settings

from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.spaces import load_space
from fedrbn_ray.utils.errors import InputError


@pytest.fixture
def write(tmp_path):
    def write(content, name="file.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_quick_is_the_default_preset():
    s = make_settings()
    assert (s.method, s.lambda_, s.temperature, s.weights) == ("fedrbn", 0.5, 0.01, "cosine")
    assert (s.test_bn, s.at_ratio, s.at_domains, s.threat_model) == ("adv", 0.2, "all", "pixel")
    assert (s.rounds, s.warmup_rounds, s.eval_every, s.lr, s.batch_size) == (20, 4, 5, 0.1, 32)
    assert (s.epsilon, s.attack_steps, s.clip_norm) == (8 / 255, 7, 10)


def test_flag_beats_config_beats_space_beats_preset(write):
    space = load_space(str(write("rounds: 1\nlr: 1\nseed: 1", "space.yaml")))
    launch, (s,) = resolve({"rounds": "3"}, write("rounds: 2\nlr: 2\nactors: 7"), space)
    assert (s.rounds, s.lr, s.seed, s.batch_size, launch.actors) == (3, 2, 1, 32, 7)


def test_the_lambda_space():
    _, points = resolve({}, space=load_space("lambda"))
    assert [s.method for s in points] == ["fedrbn"] * 5 + ["fatbn"]
    assert [s.lambda_ for s in points[:5]] == [0, 0.25, 0.5, 0.75, 1]


def test_lists_are_axes_and_grids_extend_the_top_level(write):
    text = "lr: [1, 2]\nrounds: 5\ngrids:\n- at_domains: [[a, b], 3]\n- rounds: 6"
    _, points = resolve({}, space=load_space(str(write(text))))
    assert [(s.lr, s.rounds, s.at_domains) for s in points] == [
        *((1, 5, ("a", "b")), (1, 5, 3), (2, 5, ("a", "b")), (2, 5, 3)),
        *((1, 6, "all"), (2, 6, "all")),
    ]


def test_seeds_count_up_from_the_seed():
    assert [s.seed for s in resolve({"seed": "5"}, seeds=3)[1]] == [5, 6, 7]


def test_seeds_cannot_be_added_to_a_seed_axis(write):
    with pytest.raises(InputError, match="sweeps seed already"):
        resolve({}, space=load_space(str(write("seed: [0, 1]"))), seeds=2)


CLEAN = {"method": "fatavg-dbn", "at_ratio": 0.4, "lr": 0.001, "epsilon": 4 / 255, "seed": 10}
TYPED = "Method: FATAvg_DBN\nat-ratio:\t40%\nlr: 1e-3\nepsilon: 4/255  # half\nseed: 010\n"


@pytest.mark.parametrize(
    "content",
    [
        TYPED,
        "\ufeff" + TYPED.replace("\n", "\r\n"),
        TYPED.encode("utf-16"),
        TYPED.replace(" ", "\N{NO-BREAK SPACE}") + "max_test: 480.0\n\t\n",
        json.dumps(CLEAN, indent="\t"),
    ],
)
def test_files_as_people_write_them(write, content):
    assert resolve({}, write(content))[1] == [make_settings(**CLEAN)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lamda: 1", "did you mean 'lambda'"),
        ("lr: 1\nlr: 2", "'lr' is set twice"),
        ('{"at_ratio": 1, "at-ratio": 0}', "set twice"),
        ("lambda: yes", "lambda is 'yes', but must be a number"),
        ('{"lambda": true}', "must be a number"),
        ("lambda:", "must be a number"),
        ("lambda: [0, 1]", "must be a valid number"),
        ("lr: nan", "finite"),
        ("lr: 1/0", "must be a number"),
        ("rounds: 2.5", "integer"),
        ("epsilon: 8", "did you mean 8/255"),
        ("at_ratio: 20", "did you mean 20%"),
        ("batch_size: 1", "greater than or equal to 2"),
        ("max_train: 0", "'all' or a whole number"),
        ("lr: [1", "line 1: not valid YAML"),
        ("data: ''", "must not be empty"),
        ("- lr", "expected lines"),
        (b"lr: \xe9", "not UTF-8"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(write, content, message):
    with pytest.raises(InputError, match=f"file.yaml.*{message}"):
        resolve({}, write(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lambda: []", "no values"),
        ("lambda: [0.5, 2]", "less than or equal to 1"),
        ("lambda: [0,25, 0,5]", "decimals with a point"),
        (
            "grids:\n  - lr:\n      uniform: [1, 2]\n\tseed: 2\n\t\tx: 1",
            "line 4: indent with spaces",
        ),
        ("actors: [1, 2]", "no part of a space"),
        ("image_size: [28, 32]", "the same in every trial"),
        ("grids: [1]", "must be a list whose entries"),
        ("grids:\n- grids:\n  - lr: 1", "unknown setting 'grids'"),
        (f"seed: {list(range(200))}\nrounds: {list(range(1, 201))}", "40,000 trials"),
    ],
)
def test_a_bad_space_names_the_file_and_the_cause(write, content, message):
    with pytest.raises(InputError, match=f"file.yaml.*{message}"):
        resolve({}, space=load_space(str(write(content))))


@pytest.mark.parametrize(
    "content",
    [
        "grids:\n\t- lr: [1, 2]\n\t  seed: 2",
        "grids:\n- lr: [1, 2]\n\tseed: 2",
        "grids:\r\n\tlr:\r\n\t\t- 1\r\n\t\t- 2\r\n\tseed: [2]",
        '\ufeff{"grids": {"LR": [1, "200%"]}, "seed": 2}',
    ],
)
def test_spaces_as_people_write_them(write, content):
    points = resolve({}, space=load_space(str(write(content))))[1]
    assert points == [make_settings(lr=lr, seed=2) for lr in (1, 2)]


def test_validation_needs_validation_images():
    with pytest.raises(InputError, match="no validation images"):
        make_settings(val_ratio=0)
    assert make_settings(val_ratio=0, eval_every=0).val_ratio == 0


@pytest.mark.parametrize(
    "text",
    [
        "weight_decay: [0,0005]",
        "weight_decay: [0,0005,0,001]",
        "weight_decay: [0,5e-4]",
        "weight_decay: {uniform: [0,0005]}",
        "weight_decay: {choice: [0,5]}",
        "grids: [{at_beta: [1,5]}]",
        "method.beta: [ 2,5 ]",
        "weight_decay: [0.1,0,5]",
        "weight_decay: [  # Halves.\n  0,5,\n  0,25\n]",
    ],
)
def test_a_decimal_comma_never_becomes_two_trials(text, tmp_path):
    (file := tmp_path / "space.yaml").write_text(text)
    with pytest.raises(InputError, match=r"line 1: .* decimals with a point"):
        load_space(str(file))


@pytest.mark.parametrize(
    "text", ["lambda: [0,1]", "seed: [0,5]", "lr: [0.1,1]", "lr: [1, 5]", "grids: [{seed: [0,5]}]"]
)
def test_a_comma_that_cannot_be_decimal_parts_two_values(text, tmp_path):
    (file := tmp_path / "space.yaml").write_text(text)
    assert len(load_space(str(file)).points) == 2


@pytest.mark.parametrize("text", ["batch_size: {choice: [16,32]}", "lr: {uniform: [1,5]}"])
def test_nor_is_one_in_a_random_axis_of_whole_numbers_or_between_two_ends(text, tmp_path):
    (file := tmp_path / "space.yaml").write_text(text)
    assert len(next(iter(load_space(str(file)).points[0].values())).values) == 2
