from typing import Any

from dre_jax.config.schema import Config
from dre_jax.data.dataset import TrainingData
from dre_jax.data.download import data_dir
from dre_jax.data.sources import SOURCES
from dre_jax.data.splitting import make_splits
from dre_jax.errors import unknown_name


def load_training_data(config: Config, data: Any) -> tuple[Config, TrainingData]:
    if data is not None:
        return config, make_splits(data, config.data, config.seed)
    if config.data.name not in SOURCES:
        raise unknown_name("data.name", config.data.name, SOURCES)
    dataset = SOURCES[config.data.name](data_dir(config.data.dir))
    return config, make_splits(dataset, config.data, config.seed)
