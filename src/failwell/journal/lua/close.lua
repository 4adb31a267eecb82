local row, attempt = row_name(A.token, A.turn), A.token .. ':' .. A.turn
local packed, fenced, old_row = open_run('t:' .. A.token, 'x:' .. attempt, row)
local token = token_of(packed)
local releasing = A.status == 'released' or A.status == 'crashed'

local function decide()
  if token and token.turn > A.turn then return fenced and 'late' or 'old' end
  local same = token and token.turn == A.turn and token
    or {status = 'queued', holder = '', nonce = '', deaths = ''}
  local mine = same.holder == A.holder
  if mine and (not is_open(same) or (releasing and same.status == 'queued')) then return 'repeat' end
  if not mine and same.holder ~= '' and releasing then return 'repeat' end
  if not mine and (same.status == 'closed' or same.status == 'ending') then return 'late' end
  if A.status == 'retried' then
    return 'new', {turn = A.turn + 1, status = 'queued', holder = '', nonce = '', deaths = ''}
  end
  local deaths = same.deaths
  if A.status == 'crashed' then deaths = (deaths == '' and '' or deaths .. ' ') .. '!' end
  return 'new', {
    turn = A.turn, status = releasing and 'queued' or A.status,
    holder = A.holder, nonce = same.nonce, deaths = deaths,
  }
end

local closing, new = decide()
if closing == 'late' then
  put_new('late:' .. attempt, '{}')
  save_run(false)
  return 0
end
if closing ~= 'repeat' then
  if new then
    set_token(A.token, token, new)
    if not A.keep_message then put_blob('m:' .. A.token, nil) end
    if A.count ~= '' then call('HINCRBY', P .. 'counters', A.count, 1) end
  end
  -- An overtaken attempt must not take the slot of one that came 20 turns later.
  if new or token.turn - A.turn < 20 then put(row, ARGV[3], old_row) end
  for child, child_row in pairs(A.children) do
    if call('HSETNX', KEY, 't:' .. child, '0|queued|||') == 1 then
      run.open = run.open + 1
      grown = grown + cost(64)
      put(row_name(child, 0), child_row)
    end
  end
  put_blobs()
  apply_write('close ' .. attempt)
  if run.open == 0 then
    if run.care == 0 and not run.cancelled then
      set_state('succeeded')
      call('ZREM', P .. 'due', ID)
    else
      if run.state ~= 'running' then set_state('running') end
      -- The sweep finishes the run if the caller cannot.
      call('ZADD', P .. 'due', now + (run.care == 2 and 500 or A.lease / 3), ID)
    end
  end
  save_run(true)
end
return (run.open == 0 and run.state == 'running' and run.care < 2) and 1 or 0
