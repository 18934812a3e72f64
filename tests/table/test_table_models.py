"""Other people's models. Those of timm and torchvision are in tests/apart, and Keras's in its own tests."""

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import torchmetrics
import transformers
from exactness import assert_resumes, rows, torch_run
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import nn

pytestmark = [
    pytest.mark.libraries,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error:midrun"),
]

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = SIZES | {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "attention_dropout": 0.1}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "decoder_start_token_id": 0, "pad_token_id": 0}
BART = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
}


def text():
    tokens = torch.randint(3, 50, (2, int(torch.randint(6, 14, ()))))
    return {"input_ids": tokens, "labels": tokens}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}


def audio():
    return {"input_values": torch.randn(2, 400), "labels": torch.tensor([0, 1])}


CAUSAL, IMAGE = "AutoModelForCausalLM", "AutoModelForImageClassification"
DYNAMIC = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
CONVOLUTIONS = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "num_conv_pos_embedding_groups": 2}
HUGGING_FACE = {
    "gpt2": ("gpt2", CAUSAL, TEXT, text),
    "llama": ("llama", CAUSAL, DECODER, text),
    "llama, dynamic rope": ("llama", CAUSAL, DECODER | DYNAMIC, text),
    "mixtral": ("mixtral", CAUSAL, DECODER | {"output_router_logits": True, "router_jitter_noise": 0.1}, text),
    "gemma2": ("gemma2", CAUSAL, DECODER, text),
    "qwen3": ("qwen3", CAUSAL, DECODER, text),
    "gpt_neox": ("gpt_neox", CAUSAL, TEXT, text),
    "mamba": ("mamba", CAUSAL, TEXT, text),
    "bert": ("bert", "AutoModelForMaskedLM", TEXT, text),
    "modernbert": ("modernbert", "AutoModelForMaskedLM", TEXT, text),
    "t5": ("t5", "AutoModelForSeq2SeqLM", SEQ2SEQ | {"num_layers": 2, "num_heads": 2, "d_ff": 16, "d_kv": 8}, text),
    "bart": ("bart", "AutoModelForSeq2SeqLM", SEQ2SEQ | BART | {"encoder_layerdrop": 0.3}, text),
    "vit": ("vit", IMAGE, SIZES | {"image_size": 16, "patch_size": 8}, images),
    "swin": (
        "swin",
        IMAGE,
        {"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
        images,
    ),
    "resnet": ("resnet", IMAGE, {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}, images),
    "wav2vec2": ("wav2vec2", "AutoModelForAudioClassification", SIZES | CONVOLUTIONS, audio),
}


def hugging_face(name, adapt=lambda model: model, before=None):
    kind, auto, sizes, batch = HUGGING_FACE[name]
    model = adapt(getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval())

    def prepare(step):
        if not model.training:  # as after from_pretrained
            model.train()
        if before is not None:
            before(model, step)

    return torch_run(model, batch=batch, before=prepare, loss=lambda inputs: model(**inputs).loss)


@pytest.mark.parametrize(
    "name", rows(HUGGING_FACE, ["gpt2", "llama, dynamic rope", "mixtral", "t5", "swin", "wav2vec2"])
)
def test_transformers(path, name):
    assert_resumes(path, lambda: hugging_face(name))


def test_a_model_that_generates_between_steps(path):
    def generate(model, step):
        model.eval().generate(
            torch.tensor([[3, 4]]), max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True
        )
        model.train()

    assert_resumes(path, lambda: hugging_face("llama", before=generate))


ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1),
    "dora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "vera": lambda: peft.VeraConfig(task_type="CAUSAL_LM", r=4),
    "adalora": lambda: peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=9, tinit=1, tfinal=1, init_r=4, target_r=2),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", rows(ADAPTERS, ["lora", "adalora"]))
def test_peft(path, name):
    def reallocate(model, step):
        if name == "adalora" and step > 1:
            model.base_model.update_and_allocate(step)

    assert_resumes(
        path, lambda: hugging_face("llama", lambda model: peft.get_peft_model(model, ADAPTERS[name]()), reallocate)
    )


class Recurrent(nn.LSTM):
    hidden = None

    def forward(self, x):
        y, self.hidden = super().forward(x, self.hidden and tuple(each.detach() for each in self.hidden))
        return y


def quantized():
    model = nn.Sequential(nn.Linear(8, 4))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)


TORCH = {
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 8),
    "lstm with a carried state": lambda: Recurrent(8, 8),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(8, 8)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()),
    "quantization-aware": quantized,
    "compiled": lambda: torch.compile(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), backend="eager"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TORCH)
def test_torch(path, name):
    assert_resumes(path, lambda: torch_run(TORCH[name]()))


METRICS = {
    "mean": torchmetrics.MeanSquaredError,
    "a list": lambda: torchmetrics.AUROC("binary"),
    "a collection": lambda: torchmetrics.MetricCollection(
        [torchmetrics.F1Score("binary"), torchmetrics.Recall("binary")]
    ),
    "running": lambda: torchmetrics.wrappers.Running(torchmetrics.MeanSquaredError(), 3),
    "composed": lambda: 1 - torchmetrics.Accuracy("binary"),
}


@pytest.mark.parametrize("within_model", [False, True])
@pytest.mark.parametrize("name", METRICS)
def test_torchmetrics(path, name, within_model):
    def build():
        metric = METRICS[name]()

        def train(state, step):
            if step == 6:
                metric.reset()
            metric.update(torch.rand(9), torch.arange(9) % 2)
            return metric.compute()

        return {"it": nn.ModuleDict({"metric": metric}) if within_model else metric}, train

    assert_resumes(path, build)


def test_flax_nnx(path):
    @nnx.jit
    def update(model, opt, metrics, x):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        opt.update(model, grads)
        metrics.update(loss=loss)

    tx = optax.adam(0.01)

    def build():
        rngs = nnx.Rngs(0)
        attention = nnx.MultiHeadAttention(2, 8, decode=False, dropout_rate=0.1, deterministic=False, rngs=rngs)
        model = nnx.Sequential(attention, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
        opt, metrics = nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

        def train(state, step):
            model.train()
            update(model, opt, metrics, np.random.randn(2, 3, 8))
            if step % 3 == 0:
                model.eval()
            return float(metrics.compute()["loss"])

        return {"model": model, "opt": opt, "metrics": metrics}, train

    assert_resumes(path, build)


def test_flax_linen(path):
    model, tx = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(1)]), optax.adamw(0.01)

    @jax.jit
    def update(train, x):
        return train.apply_gradients(
            grads=jax.grad(lambda params: (train.apply_fn(params, x) ** 2).mean())(train.params)
        )

    def train(state, step):
        state["train"] = update(state["train"], np.random.randn(4, 8))
        return [np.array(each) for each in jax.tree.leaves(state["train"])]

    params = model.init(jax.random.key(0), np.ones((1, 8)))
    assert_resumes(path, lambda: ({"train": TrainState.create(apply_fn=model.apply, params=params, tx=tx)}, train))
