"""Running a pretrained network. Only this module imports torch, which takes seconds."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from dksvd.base.errors import DksvdError
from dksvd.encoders.encoding import Inputs
from dksvd.encoders.weights import Weights

_SAFELY = {"local_files_only": True, "trust_remote_code": False}
# A batch of this size keeps a processor's matrix products efficient and within its cache.
_BATCH_TOKENS, _BATCH_IMAGES = 256, 2
_GPU_BATCH_FACTOR = 32
_MAX_TOKENS = 512  # for a network that states no limit
_MAX_CHARACTERS_PER_TOKEN = 100  # A longer text is cut before the tokenizer spends time on it.
_MAX_ASPECT = 16  # A thinner image would be huge once its short side has the network's size.
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
# With such keys, config.json could have the library fetch compute kernels or open other files.
_UNSAFE_KEYS = re.compile("^_|implementation|kernel_config|use_kernels|quantization|^transformers_")


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _UNSAFE_KEYS.search(key)}


def _use_onednn(model: torch.nn.Module) -> None:
    """On AMD's processors with AVX-512, its matrix product is twice as fast as torch's usual one.

    With only AVX2 it gains nothing, and converting the tensors makes a network a fifth slower.
    """
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (wide and torch.backends.mkldnn.is_available()):
        return

    def linear(weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(rows.to_mkldnn(), weight, bias).to_dense()

    for layer in model.modules():
        if type(layer) is torch.nn.Linear:
            parts = (p if p is None else p.detach().to_mkldnn() for p in (layer.weight, layer.bias))
            layer.forward = partial(linear, *parts)


class _Network:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        self.batch_factor = 1 if self.device == "cpu" else _GPU_BATCH_FACTOR
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # The library sees only the files that were hashed, so nothing else can shape the features.
        with tempfile.TemporaryDirectory() as folder, self._explained():
            for name in weights.files:
                (link := Path(folder, name)).parent.mkdir(exist_ok=True)
                if name == "config.json":
                    link.write_text(json.dumps(self._settings(name, _without_code)))
                else:
                    link.symlink_to((weights.folder / name).absolute())
            shards = self._settings("model.safetensors.index.json").get("weight_map", {}).values()
            if not all(s in weights.files and s.endswith(".safetensors") for s in shards):
                raise ValueError("its index names weights that are not its own safetensors files")
            self._load_preprocessing(folder)
            model, report = transformers.AutoModel.from_pretrained(
                folder, use_safetensors=True, dtype="float32", output_loading_info=True, **_SAFELY
            )
            # The library fills absent weights at random, so each site would have other features.
            absent = sorted(report["missing_keys"])
            if needed := [name for name in absent if not name.startswith("pooler.")]:
                raise ValueError(f"its weights lack {needed[0]}")
        self.has_pooler = not absent
        self.model = model.to(self.device).eval()
        if self.device == "cpu":
            _use_onednn(self.model)

    def _settings(self, name: str, hook: Callable[[dict[str, Any]], Any] = dict) -> Any:
        path = self.weights.folder / name
        return json.loads(path.read_bytes(), object_hook=hook) if name in self.weights.files else {}

    def _load_preprocessing(self, folder: str) -> None:
        raise NotImplementedError

    def _features(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        raise NotImplementedError

    def run(self, batch: Inputs) -> np.ndarray:
        """A row of length one for each input."""
        with torch.inference_mode(), self._explained():
            inputs = {name: torch.from_numpy(part).to(self.device) for name, part in batch.items()}
            features = torch.nn.functional.normalize(self._features(inputs).flatten(1))
            if not features.isfinite().all():
                raise ValueError("its features are not finite")
            return features.cpu().numpy()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library raises many types for a model that does not fit.
            cause = str(error).strip().partition("\n")[0]
            if "trust_remote_code" in str(error):
                cause = "it needs code of its own, which is never run"
            raise DksvdError(f"Cannot use the encoder {self.weights}: {cause}") from None


class TextNetwork(_Network):
    """It pools as its sentence-transformers files say, and by the mean if it has none."""

    def _load_preprocessing(self, folder: str) -> None:
        if not any("token" in name or "vocab" in name for name in self.weights.files):
            raise ValueError("it has no tokenizer, so it does not read text")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
        self.tokenizer.padding_side = "right"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        for module in self._settings("modules.json"):
            kind = module["type"].rpartition(".")[2]
            if kind not in ("Transformer", "Pooling", "Normalize"):
                raise ValueError(f"its module {kind} is not supported")

        settings = self._settings("sentence_bert_config.json")
        stated = self.tokenizer.model_max_length
        positions = self._settings("config.json").get("max_position_embeddings", _MAX_TOKENS)
        self.max_tokens = settings.get("max_seq_length") or min(stated, positions)
        self.lower_case = settings.get("do_lower_case", False)
        prompts = self._settings("config_sentence_transformers.json")
        self.prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name")) or ""

        pooling = self._settings("1_Pooling/config.json")
        flags = [key.partition("mode_")[2] for key in pooling if "mode_" in key and pooling[key]]
        self.pooling = pooling.get("pooling_mode") or "+".join(_POOLINGS.get(f, f) for f in flags)
        if self.pooling not in ("", "cls", "mean", "max", "lasttoken"):
            raise ValueError(f"its pooling, {self.pooling}, is not supported")
        if self.prompt and not pooling.get("include_prompt", True):
            raise ValueError("pooling without the prompt is not supported")

    def prepare(self, text: str) -> tuple[Inputs, int]:
        """The tokens, padded to the next of eight lengths in each octave, and their batch size."""
        text = self.prompt + text[: _MAX_CHARACTERS_PER_TOKEN * self.max_tokens]
        text = text.lower() if self.lower_case else text
        tokens = self.tokenizer(
            text, truncation=True, max_length=self.max_tokens, return_attention_mask=True
        )
        count = max(1, len(tokens["input_ids"]))
        step = 2 ** max(1, count.bit_length() - 4)
        length = min(count + -count % step, self.max_tokens)
        padding = {"input_ids": self.tokenizer.pad_token_id}
        inputs = {
            name: np.array(own + [padding.get(name, 0)] * (length - len(own)))
            for name, own in tokens.items()
        }
        return inputs, max(1, self.batch_factor * _BATCH_TOKENS // length)

    def _features(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        model = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model
        states, real = model(**inputs).last_hidden_state, inputs["attention_mask"]
        if self.pooling == "cls":
            return states[:, 0]
        if self.pooling == "lasttoken":
            return states[range(len(states)), real.sum(dim=1) - 1]
        if self.pooling == "max":
            return states.masked_fill(real[..., None] == 0, -torch.inf).amax(dim=1)
        return (states * real[..., None]).sum(dim=1)  # the mean, once it has length one


class ImageNetwork(_Network):
    def _load_preprocessing(self, folder: str) -> None:
        if not any("processor" in name for name in self.weights.files):
            raise ValueError("it has no preprocessor_config.json, so it does not read images")
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder, **_SAFELY)

    def prepare(self, image: Image.Image) -> tuple[Inputs, int]:
        longest = _MAX_ASPECT * min(image.size)
        if max(image.size) > longest:
            image = image.resize((min(image.width, longest), min(image.height, longest)))
        pixels = self.processor(image, return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels[0].numpy()}, self.batch_factor * _BATCH_IMAGES

    def _features(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = getattr(self.model, "get_image_features", self.model)(**inputs)  # as CLIP has
        pooled = output.get("pooler_output") if self.has_pooler else None
        return output.last_hidden_state[:, 0] if pooled is None else pooled
