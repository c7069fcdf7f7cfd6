"""TRL's and sentence-transformers' trainers under `TrainerMixin`."""

import datasets
import pytest
import sentence_transformers as st
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from sentence_transformers.sentence_transformer.evaluation import TripletEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from support.ranks import assert_stream, everyone, steps_of
from support.streams import SAMPLERS, SIZE, flatten, global_order

from hosts.transformers.parts import llama
from shardeck.integrations.transformers import TrainerMixin

datasets.disable_progress_bars()

# Row i starts with token i, so a batch's first column names its rows.
WORDS = [f"w{index}" for index in range(SIZE)] + ["<pad>", "<eos>"]
OPTIONS = {
    "use_cpu": True,
    "ddp_backend": "gloo",
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_strategy": "no",
    "save_strategy": "no",
    "activation_checkpointing": False,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "num_train_epochs": 1,
    "data_seed": 0,
}


def word_level():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return words


def table(size=SIZE, **columns):
    rows = [{name: text.format(row) for name, text in columns.items()} for row in range(size)]
    return datasets.Dataset.from_list(rows)


def mixed(base):
    return type("Mixed", (TrainerMixin, base), {})


def build(cls, arguments, model=None, **rest):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_level(), pad_token="<pad>", eos_token="<eos>"
    )
    model = model or llama(len(WORDS))
    return cls(model, args=arguments, processing_class=tokenizer, **rest)


def train(trainer, rows_of, resume=None):
    seen, step = [], trainer.training_step

    def recorded(model, inputs, *rest):
        seen.append(rows_of(inputs))
        return step(model, inputs, *rest)

    trainer.training_step = recorded
    trainer.train(resume)
    dist.barrier()
    return seen


def first_tokens(inputs):
    return inputs["input_ids"][:, 0].tolist()


def sft(sampler=None, **options):
    rows = table(text="w{0} w1 w{0} w2")
    arguments = trl.SFTConfig("sft", **OPTIONS | options)
    return build(mixed(trl.SFTTrainer), arguments, train_dataset=rows, train_sampler=sampler)


def check_sft_follows_a_mixture_and_resumes():
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 11}
    whole = train(sft(SAMPLERS["mixture"](), **options), first_tokens)
    for epoch in range(2):
        assert_stream(steps_of(whole[9 * epoch :][:9]), global_order("mixture", epoch), 8)
    resumed = sft(SAMPLERS["mixture"](), **options)
    assert train(resumed, first_tokens, "sft/checkpoint-11") == whole[11:]


def check_sft_evaluates_each_row_once():
    trainer, rows = sft(), table(13, text="w{0} w1 w{0} w2")
    ids = torch.tensor([[row, 1, row, 2, SIZE + 1] for row in range(13)])
    with torch.no_grad():
        model = llama(len(WORDS)).eval()
        alone = model(input_ids=ids, labels=ids).loss.item()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(alone, rel=1e-5)


def check_sft_may_shuffle_its_rows_only_under_a_plain_shuffle():
    with pytest.raises(ValueError, match="shuffle_dataset=True"):
        sft(SAMPLERS["mixture"](), shuffle_dataset=True).train()
    for sampler in (None, SAMPLERS["shuffle"]()):
        seen = train(sft(sampler, shuffle_dataset=True), first_tokens)
        assert set(flatten(steps_of(seen))) == set(range(SIZE))


def check_dpo_trains_and_evaluates_rows_that_do_not_fill_the_ranks():
    texts = {"prompt": "w{0} w1", "chosen": " w{0} w2", "rejected": " w3 w4 w{0}"}
    sets = {str(size): table(size, **texts) for size in (3, 9, 13)}
    trainer = build(
        mixed(trl.DPOTrainer),
        trl.DPOConfig("dpo", **OPTIONS, learning_rate=0.1, eval_strategy="epoch"),
        ref_model=llama(len(WORDS)),
        train_dataset=table(**texts),
        eval_dataset=sets,
    )
    seen = train(trainer, lambda inputs: first_tokens(inputs)[: len(inputs["input_ids"]) // 2])
    assert_stream(steps_of(seen), global_order("shuffle"), 8)

    logged = {key: value for log in trainer.state.log_history for key, value in log.items()}
    trainer.model.eval()
    for name, rows in trainer.eval_dataset.items():
        with torch.no_grad():
            alone = trainer.compute_loss(trainer.model, trainer.data_collator(list(rows)))
        assert logged[f"eval_{name}_loss"] == pytest.approx(alone.item(), rel=1e-4)


def check_grpo_and_rloo_are_refused_by_name():
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    llama(len(WORDS)).save_pretrained("policy")  # They load a reference model from its folder.
    dist.barrier()
    for cls, config in ((trl.GRPOTrainer, trl.GRPOConfig), (trl.RLOOTrainer, trl.RLOOConfig)):
        arguments = config("groups", **OPTIONS, num_generations=4, max_completion_length=2)
        rows = table(16, prompt="w{0} w1")
        trainer = build(mixed(cls), arguments, "policy", reward_funcs=reward, train_dataset=rows)
        for call in (trainer.train, lambda: trainer.evaluate(rows)):  # noqa: B023
            with pytest.raises(TypeError, match=f"{cls.__name__} .* RepeatSampler"):
                call()


def embedder(rows, sampler=None, **options):
    model = st.SentenceTransformer(
        modules=[StaticEmbedding(word_level(), embedding_dim=4)], device="cpu"
    )
    return mixed(st.SentenceTransformerTrainer)(
        model,
        st.SentenceTransformerTrainingArguments("embedder", **OPTIONS | options),
        train_dataset=rows,
        loss=MultipleNegativesRankingLoss(model),
        train_sampler=sampler,
    )


def anchors(inputs):
    return inputs["anchor_input_ids"].tolist()


def pairs():
    return table(anchor="w{0}", positive="w{0} w1")


def check_sentence_transformers_with_one_dataset_trains_and_resumes():
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 10}
    whole = train(embedder(pairs(), SAMPLERS["mixture"](), **options), anchors)
    for epoch in range(2):  # It turns drop_last on when there are several processes.
        assert_stream(steps_of(whole[8 * epoch :][:8]), global_order("mixture", epoch)[:64], 8)
    resumed = embedder(pairs(), SAMPLERS["mixture"](), **options)
    assert train(resumed, anchors, "embedder/checkpoint-10") == whole[10:]
    assert len(set(everyone(resumed.evaluate(pairs())["eval_loss"]))) == 1


def check_sentence_transformers_own_batching_is_refused_by_name():
    both = datasets.DatasetDict(a=pairs().select(range(40)), b=pairs().select(range(40, SIZE)))
    cases = {
        "ProportionalBatchSampler": embedder(both),
        "RoundRobinBatchSampler": embedder(both, multi_dataset_batch_sampler="round_robin"),
        "NoDuplicatesBatchSampler": embedder(pairs(), batch_sampler="no_duplicates"),
    }
    for name, trainer in cases.items():
        with pytest.raises(TypeError, match=f"SentenceTransformerTrainer .* {name}"):
            trainer.train()


def check_sentence_transformers_evaluates_with_an_evaluator_alone():
    trainer = embedder(pairs())
    trainer.evaluator = TripletEvaluator(["w1 w2"], ["w1 w2"], ["w3"], write_csv=False)
    assert trainer.evaluate()["eval_cosine_accuracy"] == 1
