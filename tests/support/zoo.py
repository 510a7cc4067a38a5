"""Small real models. Each builder gives a model, its loss and a batch."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.support.harness import classification, mlp, regression

ROWS = 6
VOCABULARY = 50


def tokens(length=6, rows=ROWS):
    return torch.randint(3, VOCABULARY, (rows, length))


def padding(length=6):
    return (torch.arange(length) < torch.tensor([length, 3, 4, length, 2, 5])[:, None]).long()


def labels(classes=2):
    return torch.randint(classes, (ROWS,))


def own_loss(model, batch):
    return model(**batch).loss


def without_dropout(model):
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)
    return model


def language_batch(masked=True):
    ids = tokens()
    batch = {"input_ids": ids, "labels": ids.masked_fill(padding() == 0, -100)}
    return ({**batch, "attention_mask": padding()} if masked else batch,)


DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SEQ2SEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}


def causal(kind, masked=True, **settings):
    config = hf.AutoConfig.for_model(kind, **DECODER | settings)
    return hf.AutoModelForCausalLM.from_config(config), own_loss, language_batch(masked)


def classifier(kind, **settings):
    model = hf.AutoModelForSequenceClassification.from_config(hf.AutoConfig.for_model(kind, **DECODER | settings))
    return model, own_loss, ({"input_ids": tokens(), "attention_mask": padding(), "labels": labels()},)


def vision(kind, **settings):
    model = hf.AutoModelForImageClassification.from_config(hf.AutoConfig.for_model(kind, **settings))
    return model, own_loss, ({"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": labels()},)


def translation(model):
    return model, own_loss, ({"input_ids": tokens(), "attention_mask": padding(), "labels": tokens(5)},)


def gpt2():
    return causal("gpt2", masked=False)


def llama():
    return causal("llama", num_key_value_heads=1)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**DECODER)), own_loss, language_batch()


def t5():
    config = hf.T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    return translation(hf.T5ForConditionalGeneration(config))


def vit():
    return vision("vit", image_size=16, patch_size=8, **DECODER)


def whisper():
    config = hf.WhisperConfig(num_mel_bins=4, max_source_positions=5, max_target_positions=8, **SEQ2SEQ)
    batch = {"input_features": torch.randn(ROWS, 4, 10), "labels": tokens(5)}
    return hf.WhisperForConditionalGeneration(config), own_loss, (batch,)


def lora():
    import peft

    model, loss, batch = llama()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config), loss, batch


def checkpointed(reentrant):
    model, loss, batch = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, loss, batch


def perceptron():
    model = nn.Sequential(mlp(6, 16, 16), nn.Dropout(0.1), nn.Linear(16, 3))
    return model, classification, (torch.randn(ROWS, 6), labels(3))


def normalised(channels, norm):
    """BatchNorm cancels a bias, whose gradient would be nothing but rounding."""
    return nn.Conv2d(channels, 4, 3, padding=1, bias=type(norm) is not nn.BatchNorm2d), norm


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(*normalised(4, norm()), nn.ReLU(inplace=True), *normalised(4, norm()))

    def forward(self, x):
        return F.relu(x + self.body(x))


def resnet(norm):
    stem = [*normalised(3, norm()), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4, 3)]
    model = nn.Sequential(*stem, Residual(norm), Residual(norm), *head)
    return model, classification, (torch.randn(ROWS, 3, 6, 6), labels(3))


class FrozenNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 8, 3, padding=1)])
        self.middle = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.lift = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.up = nn.ModuleList([nn.Conv2d(16, 4, 3, padding=1), nn.Conv2d(8, 1, 1)])

    def forward(self, x):
        fine = self.down[0](x).relu()
        coarse = self.down[1](F.max_pool2d(fine, 2)).relu()
        x = self.up[0](torch.cat([self.lift(self.middle(F.avg_pool2d(coarse, 2))), coarse], 1)).relu()
        return self.up[1](torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), fine], 1))


def unet():
    return UNet(), regression, (torch.randn(ROWS, 1, 8, 8), torch.randn(ROWS, 1, 8, 8))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 8, num_layers=2, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def recurrent(kind):
    return Recurrent(kind), classification, (torch.randn(ROWS, 4, 4), labels(3))


def encoder(batch_first):
    """Rows, sequence length and head size are all 6, so sizes cannot tell which is the batch."""
    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return model, regression, (torch.randn(ROWS, ROWS, 12), torch.randn(ROWS, ROWS, 12))


NEVER_JOIN = {
    "mlp": perceptron,
    "resnet-groupnorm": lambda: resnet(lambda: nn.GroupNorm(2, 4)),
    "resnet-frozen": lambda: resnet(lambda: FrozenNorm(4)),
    "encoder-batch-first": lambda: encoder(True),
    "encoder-sequence-first": lambda: encoder(False),
    "gpt2": gpt2,
    "llama": llama,
    "bert": bert,
    "t5": t5,
    "vit": vit,
    "lstm": lambda: recurrent(nn.LSTM),
    "unet": unet,
}
OTHERS = {
    "resnet-batchnorm": lambda: resnet(lambda: nn.BatchNorm2d(4)),
    "whisper": whisper,
    "lora": lora,
    "checkpointed": lambda: checkpointed(False),
    "checkpointed-reentrant": lambda: checkpointed(True),
    "gru": lambda: recurrent(nn.GRU),
    "bart": lambda: translation(hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ))),
    "opt": lambda: causal("opt", ffn_dim=24, word_embed_proj_dim=16, num_hidden_layers=1),
    "gpt-neox": lambda: causal("gpt_neox", num_hidden_layers=1),
    "bloom": lambda: causal("bloom", num_hidden_layers=1),
    "gemma2": lambda: causal("gemma2", head_dim=8, num_key_value_heads=1, sliding_window=3),
    "mamba": lambda: causal("mamba", state_size=4, num_hidden_layers=1),
    "mixtral": lambda: causal(
        "mixtral", num_key_value_heads=1, num_local_experts=3, num_hidden_layers=1, experts_implementation="batched_mm"
    ),
    "roberta": lambda: classifier("roberta", num_hidden_layers=1),
    "deberta": lambda: classifier("deberta-v2", num_hidden_layers=1, pooler_hidden_size=16, relative_attention=True),
    "convnext": lambda: vision("convnext", hidden_sizes=[4, 8], depths=[1, 1], num_stages=2),
    "swin": lambda: vision("swin", image_size=16, patch_size=2, embed_dim=4, depths=[2], num_heads=[2], window_size=4),
    "hf-resnet": lambda: vision("resnet", embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1]),
}
