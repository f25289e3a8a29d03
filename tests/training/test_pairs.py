"""The labels of a data set of pairs are fitted, validated and recorded as those of a directory are."""

import itertools

import pytest
import torch
from diffusers import DDIMScheduler
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from isofast.diffusion import Labels, Model
from isofast.training import train
from isofast.training._batches import Batches
from isofast.training._examples import data_facts, open_examples
from tests.support import small_unet
from tests.training.support import IMAGES, config

ANIMALS = Labels(3, 3, ("cat", "dog", "fox"))


class LazyPairs:
    def __init__(self, labels, **attributes):
        self.values, self.read_count = labels, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.read_count += 1
        return IMAGES[index % 7], self.values[index]


def create_model(row_count, labels=None):
    return Model(small_unet(num_class_embeds=row_count), DDIMScheduler(), labels=labels)


def read_labels(examples):
    return [examples.data[index][1] for index in range(len(examples.data))]


@pytest.mark.parametrize(
    ("row_count", "known", "values", "options", "expected_model_labels", "expected_labels"),
    [
        (3, None, [0, 1, 1], {}, Labels(2, 2), [0, 1, 1]),
        (3, None, [0, 1], {"condition_dropout": 0}, Labels(3), [0, 1]),
        (5, None, [0, 1], {"condition_dropout": 0.1}, Labels(4, 4), [0, 1]),
        (5, None, [1, 0], {"from_scratch": True}, Labels(2, 4), [1, 0]),
        (3, None, ["dog", "cat"], {}, Labels(2, 2, ("cat", "dog")), [1, 0]),
        (3, None, [10, 2], {"from_scratch": True}, Labels(2, 2, ("2", "10")), [1, 0]),
        (3, Labels(2, 2, ("2", "10")), [10, 2], {}, Labels(2, 2, ("2", "10")), [1, 0]),
        (4, Labels(3, 3, ("2", "10", "20")), [0, 2], {}, Labels(3, 3, ("2", "10", "20")), [0, 2]),
        (4, ANIMALS, ["fox", "cat"], {}, ANIMALS, [2, 0]),
        (4, ANIMALS, [2, 3], {}, ANIMALS, [2, 3]),
    ],
)
def test_labels_are_fitted(row_count, known, values, options, expected_model_labels, expected_labels):
    for data in (LazyPairs(values), [*zip(IMAGES, values, strict=False)]):
        model = create_model(row_count, known)
        assert read_labels(open_examples(config(**options), data, model)) == expected_labels
        assert model.labels == expected_model_labels


def test_torchvision_attributes_name_the_classes_and_avoid_a_full_scan():
    targets = [0, 1] * 500
    source = LazyPairs(targets, targets=targets, classes=["cat", "fox"])
    examples = open_examples(config(), ConcatDataset([Subset(source, [1]), source]), create_model(4, ANIMALS))
    assert source.read_count < 50
    assert read_labels(examples) == [2, *[0, 2] * 500]


def test_tensor_with_given_labels_gets_the_null_label():
    model = create_model(3).given(label=[0, 1])
    open_examples(config(condition_dropout=0.1), IMAGES[:2], model)
    assert model.labels == Labels(2, 2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, -1], "item 1 .* -1"),
        ([0, 0.5], r"item 1 .* 0\.5"),
        ([0, torch.tensor([0, 1])], "item 1 .* integer"),
        (["cat", "emu"], "unknown label 'emu'"),
        ([0, 1, 2, 4, 5], "5 classes"),
    ],
)
def test_invalid_label_is_refused_before_training(values, message):
    with pytest.raises(ValueError, match=message):
        open_examples(config(), LazyPairs(values), create_model(4, ANIMALS))


def test_random_labels_stay_with_their_images_and_are_not_recorded():
    counter = itertools.count()

    class RandomPairs(LazyPairs):
        def __getitem__(self, _):
            return super().__getitem__(next(counter) % 3)

    model, options = create_model(4, ANIMALS), config(batch_size=8, flip=False, condition_dropout=0)
    examples = open_examples(options, RandomPairs([0, 1, 2, 0]), model)
    batch = Batches(examples, options, model)[0]
    assert torch.equal(batch.images[0], IMAGES[batch.conditions[0]])
    assert not any("checksum" in key for key in data_facts(examples))


def test_resume_refuses_changed_labels(tmp_path):
    options = {"output": tmp_path, "resume": True, "lambda_iso": 0}
    labels = torch.arange(7) % 2
    train(config(**options, steps=1), model=create_model(3), data=TensorDataset(IMAGES, labels))
    with pytest.raises(ValueError, match="labels' or captions' checksum"):
        train(config(**options), model=create_model(3), data=TensorDataset(IMAGES, 1 - labels))
    resumed = train(config(**options, steps=2), model=create_model(3), data=TensorDataset(IMAGES, labels))
    assert resumed.labels == Labels(2, 2)
