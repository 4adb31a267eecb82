-- The request leaves out whatever is empty, false or 0. ARGV[3] is the row.
-- quick_close.lua does the same for the commonest case.

local turn, status = A.attempt_number or 0, A.status
local row, attempt = ('a:%s:%d'):format(A.step_key, turn % 20), ('%s:%d'):format(A.step_key, turn)
local packed, fenced_by, old_row = open_run('t:' .. A.step_key, 'x:' .. attempt, row)
if not packed and (buried(ID, A.step_key) or -1) >= turn then return 0 end
local token = token_of(packed)
local same = token and token.turn == turn and token or token_of('0|queued|||')
local mine, releasing = same.holder == A.owner, status == 'released' or status == 'crashed'

local closing = 'new'
if status == 'overtaken' then
  if not run.state then return 0 end
  closing = 'late'
elseif token and token.turn > turn then
  closing = fenced_by and fenced_by ~= A.owner and 'late' or 'old'
elseif mine then
  if not same.open or (releasing and same.status == 'queued') then closing = 'repeat' end
elseif releasing and same.holder ~= '' then
  closing = 'repeat'
elseif same.status == 'closed' or same.status == 'ending' then
  closing = 'late'
end

if closing == 'late' then
  put_new('late:' .. attempt, '{}')
  save_run(false)
  return 0
end
-- Celery's result of the step, as ARGV[4] to [6]. One that is already there is Celery's to judge.
if A.result and closing ~= 'repeat' then
  local expiry = ARGV[6] == '0' and {} or {'EX', ARGV[6]}
  if not redis.call('SET', ARGV[4], ARGV[5], 'NX', unpack(expiry)) then return -1 end
  redis.call('PUBLISH', ARGV[4], ARGV[5])
end
if closing == 'new' then
  if status == 'retried' then
    set_token(A.step_key, packed, token, turn + 1, 'queued', '', '', '')
  else
    local deaths = same.deaths
    if status == 'crashed' then deaths = (deaths == '' and '' or deaths .. ' ') .. '!' end
    if releasing then status = 'queued' end
    set_token(A.step_key, packed, token, turn, status, A.owner, same.nonce, deaths)
  end
  if not A.keep_message then put_blob('m:' .. A.step_key, nil) end
  if A.count then call('HINCRBY', P .. 'counters', A.count, '1') end
end
if closing ~= 'repeat' then
  -- An overtaken attempt must not take the slot of one that came 20 turns later.
  if closing == 'new' or token.turn - turn < 20 then put(row, ARGV[3], old_row) end
  if A.children then
    for child, child_row in pairs(A.children) do
      if put_new('t:' .. child, '0|queued|||') then
        run.open = run.open + 1
        put('a:' .. child .. ':0', child_row)
      end
    end
  end
  apply_write()
  if run.open == 0 then
    if A.unsure then run.care = math.max(run.care, 1) end
    if run.care == 0 and not run.cancelled then
      set_state('succeeded')
      call('ZREM', P .. 'due', ID)
    else
      if run.state ~= 'running' then set_state('running') end
      -- The sweep finishes the run if the caller cannot.
      call('ZADD', P .. 'due', now + (run.care == 2 and 500 or (A.lease or 0) / 3), ID)
    end
  end
  save_run(true)
end
return (run.open == 0 and run.state == 'running' and run.care < 2) and 1 or 0
