"""Every flag of llama-server, and what it does here.

A row's key has the flag's spellings, then its variables: NAME means LLAMA_ARG_NAME, and $NAME is
taken literally. A bar marks a switch, and the spellings after it turn the switch off. A question
mark means that on, off or auto may follow. A row's value is an `Effect`, or the name of one of our
flags.
"""

from tokenmill.cli.flags import boolean, file_text, integer, json_object
from tokenmill.cli.llama import effects
from tokenmill.cli.llama.effects import (
    Effect,
    always_on,
    coder,
    gpt_oss,
    no_effect,
    option,
    reader,
    refused,
    refused_switch,
    same_named_options,
    sets,
)
from tokenmill.options import EmbedOptions, LoadOptions

_PLACED = no_effect("only --device, -ngl, -ts, --cpu-moe and --n-cpu-moe say what runs where")
_CORES = no_effect("one pool of --threads does all the work, and taskset or nice can confine it")
_MAPPED = no_effect("packed weights are mapped from the cache on disk")
_PAGED = no_effect("all requests share one paged cache, which fits itself into --memory")
_ALWAYS_ON = no_effect("a route is on whenever the model can serve it")
_DRAFTS = no_effect("drafts tune themselves, and never change an answer")
_PLAIN_LOG = no_effect("each line of the log has a date and a level, and no colour")
_ROPE = "the model's own RoPE settings always apply (see --grp-attn-n)"
_STEERING = refused("there are no control vectors")
_NO_URL = refused("models come from files or from the Hugging Face hub")
_NO_TOOLS = "the server runs no tools itself"
_NO_SPEECH = "no model here makes speech"
_NO_VIDEO = no_effect("no model here takes video")
_IMAGE_SIZE = refused("an image is sized as the model's own processor sizes it", "-1", "0")

TABLE: dict[str, Effect | str] = {
    # The model
    "-m --model MODEL": sets("model"),
    "-hf -hfr --hf-repo HF_REPO": sets("hf_repo"),
    "-hff --hf-file HF_FILE": sets("hf_file"),
    "-hft --hf-token": sets("hf_token"),
    "--offline | OFFLINE $LLAMA_OFFLINE": sets("offline", boolean),
    "-mu --model-url MODEL_URL": _NO_URL,
    "-dr --docker-repo DOCKER_REPO": _NO_URL,
    "-a --alias ALIAS": effects.aliases,
    "--tags TAGS": no_effect("models have no tags"),
    "-mm --mmproj MMPROJ": "--mmproj",
    "--mmproj-auto | --no-mmproj --no-mmproj-auto MMPROJ_AUTO": effects.projector,
    "-mmu --mmproj-url MMPROJ_URL": _NO_URL,
    "--lora --lora-scaled": "--lora",
    "--lora-init-without-apply |": sets("apply_lora", lambda text: not boolean(text)),
    "--control-vector --control-vector-scaled --control-vector-layer-range": _STEERING,
    "--override-kv": refused("a model's metadata is read as it is"),
    "--check-tensors |": no_effect("shapes and sizes are always checked"),
    "--pooling POOLING": sets("pooling", str, "rank"),
    "--embd-normalize": sets("embd_normalize", reader(EmbedOptions, "normalize")),
    "--image-min-tokens IMAGE_MIN_TOKENS": _IMAGE_SIZE,
    "--image-max-tokens IMAGE_MAX_TOKENS": _IMAGE_SIZE,
    "--video-fps --video-timestamp-interval --video-ffmpeg-dir VIDEO_FPS "
    "VIDEO_TIMESTAMP_INTERVAL VIDEO_FFMPEG_DIR": _NO_VIDEO,
    "-mv --model-vocoder -hfv -hfrv --hf-repo-v -hffv --hf-file-v HF_REPO_V HF_FILE_V": refused(
        _NO_SPEECH
    ),
    "--tts-use-guide-tokens |": refused_switch(_NO_SPEECH),
    "--rope-scaling ROPE_SCALING_TYPE": refused(_ROPE),
    "--rope-scale ROPE_SCALE": refused(_ROPE, "1"),
    "--rope-freq-base ROPE_FREQ_BASE": refused(_ROPE, "0"),
    "--rope-freq-scale ROPE_FREQ_SCALE": refused(_ROPE, "0", "1"),
    "--yarn-orig-ctx YARN_ORIG_CTX": refused(_ROPE, "0"),
    "--yarn-ext-factor YARN_EXT_FACTOR": refused(_ROPE, "-1"),
    "--yarn-attn-factor YARN_ATTN_FACTOR": refused(_ROPE, "-1", "1"),
    "--yarn-beta-slow YARN_BETA_SLOW": refused(_ROPE, "-1", "1"),
    "--yarn-beta-fast YARN_BETA_FAST": refused(_ROPE, "-1", "32"),
    # Presets
    "--fim-qwen-1.5b-default |": coder("Qwen2.5-Coder-1.5B"),
    "--fim-qwen-3b-default |": coder("Qwen2.5-Coder-3B"),
    "--fim-qwen-7b-default |": coder("Qwen2.5-Coder-7B"),
    "--fim-qwen-7b-spec |": coder("Qwen2.5-Coder-7B", drafted=True),
    "--fim-qwen-14b-spec |": coder("Qwen2.5-Coder-14B", drafted=True),
    "--fim-qwen-30b-default |": coder("Qwen3-Coder-30B-A3B-Instruct"),
    "--gpt-oss-20b-default |": gpt_oss("gpt-oss-20b-GGUF"),
    "--gpt-oss-120b-default |": gpt_oss("gpt-oss-120b-GGUF"),
    "--embd-gemma-default --vision-gemma-4b-default --vision-gemma-12b-default |": refused_switch(
        "neither Gemma's encoder nor its vision tower runs here"
    ),
    # Listening
    "--host HOST": "--host",
    "--port PORT": "--port",
    "--api-key API_KEY $LLAMA_API_KEY": "--api-key",
    "--api-key-file API_KEY_FILE": lambda path: {"key_files": [path]},
    "--api-prefix API_PREFIX": sets("api_prefix"),
    "--ssl-cert-file SSL_CERT_FILE": sets("certificate"),
    "--ssl-key-file SSL_KEY_FILE": sets("private_key"),
    "--cors-origins CORS_ORIGINS": "--allow-origin",
    "--cors-methods --cors-headers CORS_METHODS CORS_HEADERS": refused(
        "a page that may call the server may do so in any way", "*", "get, post, delete, options"
    ),
    "--cors-credentials | --no-cors-credentials CORS_CREDENTIALS": always_on(
        "a page that may call the server may send credentials"
    ),
    "--reuse-port | REUSE_PORT": refused_switch("a port has one server (see --replicas)"),
    "-to --timeout TIMEOUT": no_effect("a request may take as long as its client waits"),
    "--sse-ping-interval SSE_PING_INTERVAL": no_effect(
        "a stream is never silent for over 20 seconds"
    ),
    "--threads-http THREADS_HTTP": no_effect("threads for HTTP start as they are needed"),
    "--ui --webui | --no-ui --no-webui UI WEBUI": sets("page", boolean),
    "--ui-config --webui-config UI_CONFIG WEBUI_CONFIG": effects.page_settings,
    "--ui-config-file --webui-config-file UI_CONFIG_FILE WEBUI_CONFIG_FILE": lambda path: (
        effects.page_settings(file_text(path))
    ),
    "--path STATIC_PATH": refused("the server has no files to serve but its own page"),
    "--media-path": refused("no request may read a local file"),
    "--tools --tools-runtime TOOLS TOOLS_RUNTIME": refused(_NO_TOOLS),
    "--mcp-servers-config --mcp-servers-json MCP_SERVERS_CONFIG MCP_SERVERS_JSON": refused(
        _NO_TOOLS
    ),
    "-ag --agent | -no-ag --no-agent AGENT": refused_switch(_NO_TOOLS),
    "--ui-mcp-proxy --webui-mcp-proxy | --no-ui-mcp-proxy --no-webui-mcp-proxy UI_MCP_PROXY "
    "WEBUI_MCP_PROXY": refused_switch(_NO_TOOLS),
    # Routes
    "--embedding --embeddings | EMBEDDINGS": _ALWAYS_ON,
    "--rerank --reranking | RERANKING": _ALWAYS_ON,
    "--metrics | ENDPOINT_METRICS": _ALWAYS_ON,
    "--props | ENDPOINT_PROPS": sets("props", boolean),
    "--slots | --no-slots ENDPOINT_SLOTS": sets("slots", boolean),
    "--slot-save-path SLOT_SAVE_PATH": "--slot-save-path",
    "--spm-infill |": sets("spm_infill", boolean),
    # Several models
    "--models-dir MODELS_DIR": "--models-dir",
    "--models-preset MODELS_PRESET": sets("models_preset"),
    "--models-max MODELS_MAX": "--models-max",
    "--models-autoload | --no-models-autoload MODELS_AUTOLOAD": sets("autoload", boolean),
    "--sleep-idle-seconds": sets("idle_seconds", integer(1), "-1"),
    # Sizes. Unlike the option ctx_size, -c is a total for all slots, so it has no upper limit.
    "-c --ctx-size CTX_SIZE": sets("ctx_size", integer(2), "0"),
    "--kv-unified-per-slot KV_UNIFIED_PER_SLOT": sets("slot_context", integer(2), "0"),
    "-n --n-predict --predict N_PREDICT": option("max_tokens", None, "-1", "-2"),
    "-np --parallel N_PARALLEL": sets("parallel", reader(LoadOptions, "parallel"), "-1", "auto"),
    "-b --batch-size BATCH": sets("batch_size", integer(1)),
    "-ub --ubatch-size UBATCH": no_effect("each step sizes itself"),
    "-cb --cont-batching | -nocb --no-cont-batching CONT_BATCHING": no_effect(
        "requests always share their steps, which never changes an answer"
    ),
    # The device
    "-t --threads THREADS": sets("threads", reader(LoadOptions, "threads"), "-1", "0"),
    "-tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll": _CORES,
    "-Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch "
    "--poll-batch": _CORES,
    "--numa NUMA": "--numa",
    "-dev --device DEVICE": effects.device,
    "-ngl --n-gpu-layers --gpu-layers N_GPU_LAYERS": sets(
        "gpu_layers", reader(LoadOptions, "gpu_layers"), "auto", "all", "-1", "-2"
    ),
    "-ts --tensor-split TENSOR_SPLIT": "--tensor-split",
    "-cmoe --cpu-moe | CPU_MOE": "--cpu-moe",
    "-ncmoe --n-cpu-moe N_CPU_MOE": "--n-cpu-moe",
    "-sm --split-mode -mg --main-gpu SPLIT_MODE MAIN_GPU": _PLACED,
    "-ot --override-tensor OVERRIDE_TENSOR": _PLACED,
    "-ncffn --n-cpu-ffn --moe-cache-mib -mmdev --mmproj-device N_CPU_FFN MOE_CACHE_MIB": _PLACED,
    "--no-host | NO_HOST": _PLACED,
    "-kvo --kv-offload | -nkvo --no-kv-offload KV_OFFLOAD": _PLACED,
    "--op-offload --mmproj-offload | --no-op-offload --no-mmproj-offload MMPROJ_OFFLOAD": _PLACED,
    "-bs --backend-sampling | BACKEND_SAMPLING": _PLACED,
    "--rpc RPC": refused("a model runs on one machine (see `tokenmill cluster`)"),
    "-fa --flash-attn ? FLASH_ATTN": no_effect("attention is always fused"),
    "-fit --fit ? FIT": _PAGED,
    "-fitt --fit-target -fitc --fit-ctx FIT_TARGET FIT_CTX": _PAGED,
    "--mlock --mmap | --no-mmap MLOCK MMAP": _MAPPED,
    "--repack -dio --direct-io | -nr --no-repack -ndio --no-direct-io REPACK DIO": _MAPPED,
    "-lm --load-mode -lzm --lazy-mode LOAD_MODE LAZY_MODE": _MAPPED,
    "--warmup | --no-warmup": no_effect("a loaded model is ready"),
    "--mtmd-batch-max-tokens MTMD_BATCH_MAX_TOKENS": no_effect("each step sizes itself"),
    # The cache
    "-ctk --cache-type-k CACHE_TYPE_K": sets("key_type", effects.cache_type),
    "-ctv --cache-type-v CACHE_TYPE_V": sets("value_type", effects.cache_type),
    "--cache-prompt | --no-cache-prompt CACHE_PROMPT": option("cache_prompt"),
    "--cache-reuse CACHE_REUSE": "--cache-reuse",
    "--context-shift | --no-context-shift CONTEXT_SHIFT": "--context-shift",
    "-gan --grp-attn-n GRP_ATTN_N": "--grp-attn-n",
    "-gaw --grp-attn-w GRP_ATTN_W": "--grp-attn-w",
    "-cram --cache-ram CACHE_RAM": _PAGED,
    "-dt --defrag-thold -sps --slot-prompt-similarity DEFRAG_THOLD": _PAGED,
    "-ctxcp --ctx-checkpoints --swa-checkpoints CTX_CHECKPOINTS": _PAGED,
    "-cpent --checkpoint-every-n-tokens -cms --checkpoint-min-step CHECKPOINT_EVERY_NT "
    "CHECKPOINT_MIN_SPACING_NT": _PAGED,
    "-kvu --kv-unified --swa-full | -no-kvu --no-kv-unified KV_UNIFIED SWA_FULL": _PAGED,
    "--cache-idle-slots | --no-cache-idle-slots CACHE_IDLE_SLOTS": _PAGED,
    # Chat
    "--jinja | --no-jinja JINJA": always_on("templates are always Jinja"),
    "--chat-template CHAT_TEMPLATE": "--chat-template",
    "--chat-template-file CHAT_TEMPLATE_FILE": "--chat-template-file",
    "--chat-template-kwargs CHAT_TEMPLATE_KWARGS $LLAMA_CHAT_TEMPLATE_KWARGS": option(
        "chat_template_kwargs", json_object
    ),
    "--reasoning-format THINK": option("reasoning_format", str, "auto"),
    "-rea --reasoning ? REASONING": option("enable_thinking", boolean, "auto"),
    "--reasoning-effort REASONING_EFFORT": option("reasoning_effort", str, "default"),
    "--reasoning-budget THINK_BUDGET": option("reasoning_budget", None, "-1"),
    "--reasoning-budget-message THINK_BUDGET_MESSAGE": refused("a budget ends in fixed words"),
    "--reasoning-preserve | --no-reasoning-preserve REASONING_PRESERVE": sets(
        "preserve_reasoning", boolean
    ),
    "--prefill-assistant | --no-prefill-assistant PREFILL_ASSISTANT": sets(
        "prefill_assistant", boolean
    ),
    "--skip-chat-parsing | --no-skip-chat-parsing SKIP_CHAT_PARSING": refused_switch(
        "tool calls are always parsed (see --reasoning-format none)"
    ),
    "-sp --special |": refused_switch("a request names what is to show in preserved_tokens"),
    "-r --reverse-prompt": option("stop", lambda text: [text]),
    "-e --escape | --no-escape": sets("read_escapes", boolean),
    # Sampling
    "-s --seed": option("seed", int, "-1", str(2**32 - 1)),
    "--temp --temperature TEMPERATURE": option("temperature", lambda text: max(float(text), 0.0)),
    "--top-k TOP_K": option("top_k", lambda text: max(0, int(text))),
    **same_named_options(
        *("--top-p TOP_P", "--min-p MIN_P", "--typical --typical-p", "--top-nsigma --top-n-sigma"),
        *("--xtc-probability", "--xtc-threshold", "--dynatemp-range", "--mirostat"),
        *("--repeat-penalty REPEAT_PENALTY", "--repeat-last-n"),
        *("--presence-penalty PRESENCE_PENALTY", "--frequency-penalty FREQUENCY_PENALTY"),
        *("--dry-multiplier", "--dry-base", "--dry-allowed-length", "--dry-penalty-last-n"),
        *("--ignore-eos |", "--grammar"),
    ),
    "--dynatemp-exp": option("dynatemp_exponent"),
    "--dry-sequence-breaker": option("dry_sequence_breakers", effects.breakers),
    "--mirostat-lr": option("mirostat_eta"),
    "--mirostat-ent": option("mirostat_tau"),
    "--adaptive-target": effects.adaptive_target,
    "--adaptive-decay": no_effect("there is no adaptive-p sampler"),
    "--samplers": option("samplers", lambda text: tuple(filter(None, text.split(";")))),
    "--sampler-seq --sampling-seq": option("samplers", str),
    "-l --logit-bias": option("logit_bias", effects.logit_bias),
    "--grammar-file": option("grammar", file_text),
    "-j --json-schema": option("json_schema", json_object),
    "-jf --json-schema-file": option("json_schema", lambda path: json_object(file_text(path))),
    # Speculation
    "-md --spec-draft-model --model-draft SPEC_DRAFT_MODEL MODEL_DRAFT": "--draft",
    "-hfd -hfrd --spec-draft-hf --hf-repo-draft SPEC_DRAFT_HF_REPO HFD_REPO": "--draft",
    "--draft": effects.draft,
    "--spec-type SPEC_TYPE": sets("speculate", lambda text: text != "none"),
    "--spec-default --spec-draft-backend-sampling | --no-spec-draft-backend-sampling "
    "SPEC_DRAFT_BACKEND_SAMPLING": _DRAFTS,
    "--draft-max --draft-n --spec-draft-n-max DRAFT_MAX SPEC_DRAFT_N_MAX": _DRAFTS,
    "--draft-min --draft-n-min --spec-draft-n-min DRAFT_MIN SPEC_DRAFT_N_MIN": _DRAFTS,
    "--draft-p-min --spec-draft-p-min DRAFT_P_MIN SPEC_DRAFT_P_MIN": _DRAFTS,
    "--draft-p-split --spec-draft-p-split --spec-draft-sampling SPEC_DRAFT_P_SPLIT "
    "SPEC_DRAFT_SAMPLING": _DRAFTS,
    "-cd --ctx-size-draft -lcs --lookup-cache-static -lcd --lookup-cache-dynamic "
    "CTX_SIZE_DRAFT": _DRAFTS,
    "-ctkd --cache-type-k-draft --spec-draft-type-k SPEC_DRAFT_CACHE_TYPE_K": _DRAFTS,
    "-ctvd --cache-type-v-draft --spec-draft-type-v SPEC_DRAFT_CACHE_TYPE_V": _DRAFTS,
    "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match": _DRAFTS,
    **{
        f"--spec-ngram{kind}-size-n --spec-ngram{kind}-size-m --spec-ngram{kind}-min-hits": _DRAFTS
        for kind in ("", "-simple", "-map-k", "-map-k4v")
    },
    "--spec-synth-len --spec-synth-rates SPEC_SYNTH_LEN SPEC_SYNTH_RATES": refused(
        "a draft is always checked"
    ),
    "-ngld --n-gpu-layers-draft --gpu-layers-draft --spec-draft-ngl N_GPU_LAYERS_DRAFT": _PLACED,
    "-devd --device-draft --spec-draft-device -otd --override-tensor-draft "
    "--spec-draft-override-tensor": _PLACED,
    "-cmoed --cpu-moe-draft --spec-draft-cpu-moe | SPEC_DRAFT_CPU_MOE": _PLACED,
    "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe "
    "SPEC_DRAFT_N_CPU_MOE": _PLACED,
    "-td -tbd -Cd -Crd -Cbd": _CORES,
    **{
        f"--{name}-draft --spec-draft-{name} --{name}-batch-draft --spec-draft-{name}-batch": _CORES
        for name in ("threads", "cpu-mask", "cpu-range", "cpu-strict", "prio", "poll")
    },
    # The log
    "--log-disable |": sets("quiet", boolean),
    "-v --verbose --log-verbose |": sets("verbose", boolean),
    "-lv --verbosity --log-verbosity LOG_VERBOSITY $LLAMA_LOG_VERBOSITY": no_effect(
        "there are only --log-disable and --verbose"
    ),
    "--log-file LOG_FILE $LLAMA_LOG_FILE": sets("log_file"),
    "--log-colors ? LOG_COLORS $LLAMA_LOG_COLORS": _PLAIN_LOG,
    "--log-prefix --log-timestamps | --no-log-prefix --no-log-timestamps LOG_PREFIX "
    "LOG_TIMESTAMPS $LLAMA_LOG_PREFIX $LLAMA_LOG_TIMESTAMPS": _PLAIN_LOG,
    "--log-jsonl | --no-log-jsonl LOG_JSONL": sets(
        "log_format", lambda text: "json" if boolean(text) else "text"
    ),
    "--log-prompts-dir": refused("no prompt is ever logged"),
    "--verbose-prompt |": no_effect("no prompt is ever logged"),
    "--perf | --no-perf PERF": no_effect("timings are always taken"),
    "--list-devices |": refused_switch("it starts no server (see `tokenmill devices`)"),
    "-cl --cache-list --license --completion-bash --usage |": refused_switch(
        "it starts no server (see `tokenmill --help`)"
    ),
}
