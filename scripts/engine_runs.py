"""Start real engines and count what their drafters do. The engines' tests and benchmarks share this."""

import json
import os
from collections import Counter

import llvmlite.binding
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anpd.cli.prompts import BUILT_IN, read_prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the scheduler and the proposer can be watched
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # Without these four, vLLM probes the network for its address and reports its use.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
PROPOSER = {"method": "custom_class", "model": "anpd.engines.vllm.Proposer"}


def chat_ids(texts, model=MODEL):
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def built_in_prompts(per_category=None):
    return [prompt.text for prompt in read_prompts(BUILT_IN, per_category)]


class Vllm:
    def __init__(self, speculative_config, rows, model=MODEL, **options):
        os.environ.update(VLLM_SETTINGS)
        # On a CPU without Triton, vLLM reads the __dict__ of every module's globals. This one of numba's has none.
        llvmlite.binding.ffi.lib._fntab["__dict__"] = {}
        from vllm import LLM

        options |= {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "max_num_seqs": rows}
        self._llm = LLM(model, speculative_config=speculative_config, enable_prefix_caching=False, **options)
        self.counts = Counter()
        scheduler = self._llm.llm_engine.engine_core.engine_core.scheduler
        tally = scheduler.make_spec_decoding_stats

        def counted(stats, **named):
            self.counts.update(drafted=named["num_draft_tokens"], accepted=named["num_accepted_tokens"])
            return tally(stats, **named)

        scheduler.make_spec_decoding_stats = counted

    def answer(self, prompts, new_tokens):
        """Greedy answers to all the prompts at once. `new_tokens` has a limit for each."""
        from vllm import SamplingParams

        settings = [SamplingParams(temperature=0, max_tokens=limit) for limit in new_tokens]
        outputs = self._llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]


class LlamaCpp:
    def __init__(self, path, draft_model, threads=None):
        from llama_cpp import Llama

        options = {"n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
        # A half-precision cache rounds enough to turn near-ties, as the width of a pass changes.
        options |= {"type_k": 0, "type_v": 0}
        self.llm = Llama(str(path), draft_model=draft_model, logits_all=draft_model is not None, **options)
        self.counts = Counter()
        evaluate = self.llm.eval

        def counted(tokens):
            self.counts.update(passes=1, drafted=len(tokens) - 1 if self._answering else 0)
            self._answering = True
            evaluate(tokens)

        self.llm.eval = counted

    def answer(self, prompt, new_tokens):
        self._answering, passes, answer = False, self.counts["passes"], []
        for token in self.llm.generate(prompt, temp=0):
            answer.append(token)
            if len(answer) == new_tokens or token == self.llm.token_eos():
                break
        self.counts["accepted"] += len(answer) - (self.counts["passes"] - passes)
        return answer


def write_gguf(path, name=MODEL):
    """A float32 GGUF file of a model of SmolLM2's family."""
    import gguf

    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    added = set(tokenizer.added_tokens_decoder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in added] for token in range(len(tokens))])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        weight = weight.detach().to(torch.float32)
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, and transformers a head's two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
