"""Small language models with tied heads, converted or plain, and a program that trains one."""

import glob
import os

import torch
import transformers

import embank.torch
import embank.transformers
from trainer_runs import OPTIMIZERS, kill_self, start_program, weights

SIZES = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 16, "intermediate_size": 16, "tie_word_embeddings": True}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
MODELS = {
    "gpt2": (transformers.GPT2LMHeadModel, transformers.GPT2Config),
    "bert": (transformers.BertForMaskedLM, transformers.BertConfig),
    "llama": (transformers.LlamaForCausalLM, transformers.LlamaConfig),
}
TOKENS = torch.randint(40, (32, 6), generator=torch.Generator().manual_seed(1))
DATA = [{"input_ids": each, "labels": each} for each in TOKENS]


def new_model(store=None, kind="gpt2", **options):
    torch.manual_seed(0)
    model_class, config_class = MODELS[kind]
    model = model_class(config_class(**SIZES | options))
    return model if store is None else embank.torch.convert(model, store)


class Trainer(transformers.Trainer):
    """Its best checkpoint is that of step 6."""

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_score"] = -abs(self.state.global_step - 6)
        return output


def trainer(model, folder, *callbacks, optimizer="adagrad", best=False, **options):
    """`optimizer=None` leaves the Trainer its own."""
    usual = {"max_steps": 12, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.01}
    usual |= {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    if best:
        usual |= {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "score"}
        usual |= {"load_best_model_at_end": True}
    arguments = transformers.TrainingArguments(str(folder), **usual | options)
    own = None if optimizer is None else OPTIMIZERS[optimizer](model.parameters())
    data = {"train_dataset": DATA, "eval_dataset": DATA[:4]}
    return Trainer(model, arguments, **data, callbacks=list(callbacks), optimizers=(own, None))


def losses(trainer):
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


class Killer(transformers.TrainerCallback):
    def __init__(self, event, step):
        setattr(self, event, lambda _, state, *__, **___: self._reach(state.global_step == step))

    def _reach(self, is_time):
        if is_time:
            kill_self()


def main(store, folder, kill=None, model=None, **options):
    callbacks = [*([Killer(*kill)] if kill else []), embank.transformers.Checkpoints()]
    training = trainer(new_model(store, **model or {}), folder, *callbacks, **options)
    training.train(resume_from_checkpoint=bool(glob.glob(os.path.join(folder, "checkpoint-*"))))
    return weights(training.model)


if __name__ == "__main__":
    start_program(main)
